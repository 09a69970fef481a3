"""Flags that several commands share."""

import math
from pathlib import Path
from typing import Annotated

from hbmtop.base import limits
from hbmtop.cli.flags import Option


def positive_seconds(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError("give a number of seconds above 0.")
    return value


Url = Annotated[
    list[str] | None,
    Option("--url", metavar="URL", help="A vLLM server; repeat it for several. Default: local vLLM processes."),
]
Mock = Annotated[bool, Option("--mock", help="Use a simulated 8xH100 box.")]
Scenario = Annotated[
    str | None, Option("--scenario", metavar="NAME", help="What happens on the mock box; `list` names them.")
]
Record = Annotated[Path | None, Option("--record", metavar="FILE.csv", help="Record every frame.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
Rotate = Annotated[bool, Option("--rotate-daily", help="Record to one file for each UTC day.")]
_INTERVAL = Option(
    "--interval",
    metavar="S",
    min=limits.SHORTEST_INTERVAL_S,
    max=limits.LONGEST_INTERVAL_S,
    help="Seconds between frames.",
)
Interval = Annotated[float, _INTERVAL]
MaybeInterval = Annotated[float | None, _INTERVAL]
Duration = Annotated[
    float | None, Option("--duration", metavar="S", callback=positive_seconds, help="Stop after this many seconds.")
]
Once = Annotated[bool, Option("--once", help="Print one frame and exit.")]
Plain = Annotated[bool, Option("--plain", help="Print text; the default when output is not a terminal.")]
Json = Annotated[bool, Option("--json", help="Print one JSON frame a line.")]
Ascii = Annotated[bool, Option("--ascii", help="Draw with ASCII characters only.")]
_EACH = " Once for all servers, or once for each --url."
ModelOpt = Annotated[
    list[str] | None,
    Option("--model", metavar="MODEL", help="The served model: a preset, a config.json or a hub id." + _EACH),
]
PrecisionOpt = Annotated[
    list[str] | None, Option("--precision", metavar="NAME", help="The precision of its weights." + _EACH)
]
GpusOpt = Annotated[
    list[str] | None, Option("--gpus", metavar="0,1,2,3", help="Its GPUs, by nvidia-smi's numbers." + _EACH)
]
AcceleratorOpt = Annotated[
    list[str] | None, Option("--accelerator", metavar="NAME", help="Its accelerator: a preset or a file." + _EACH)
]
TpOpt = Annotated[list[int] | None, Option("--tp", metavar="N", min=1, help="Its tensor-parallel size." + _EACH)]
BaselineOpt = Annotated[
    Path | None, Option("--baseline", metavar="FILE", help="Compare with a file from run --save-baseline.")
]
NoGpm = Annotated[bool, Option("--no-gpm", help="Leave the GPU's performance counters (GPM) alone.")]
