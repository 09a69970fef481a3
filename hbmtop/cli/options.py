"""Flags that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from hbmtop.base import limits


def _interval(value: float | None) -> float | None:
    if value is not None and not limits.SHORTEST_INTERVAL_S <= value <= limits.LONGEST_INTERVAL_S:
        raise typer.BadParameter(f"give seconds from {limits.SHORTEST_INTERVAL_S:g} to {limits.LONGEST_INTERVAL_S:g}.")
    return value


def _duration(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give a number of seconds above 0.")
    return value


Url = Annotated[
    list[str] | None,
    typer.Option("--url", metavar="URL", help="A vLLM server; repeat it for several. Default: local vLLM processes."),
]
Mock = Annotated[bool, typer.Option("--mock", help="Use a simulated 8xH100 box.")]
Scenario = Annotated[
    str | None, typer.Option("--scenario", metavar="NAME", help="What happens on the mock box; `list` names them.")
]
Record = Annotated[Path | None, typer.Option("--record", metavar="FILE.csv", help="Record every frame.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]
Rotate = Annotated[bool, typer.Option("--rotate-daily", help="Record to one file for each UTC day.")]
_INTERVAL = typer.Option("--interval", metavar="S", callback=_interval, help="Seconds between frames.")
Interval = Annotated[float, _INTERVAL]
MaybeInterval = Annotated[float | None, _INTERVAL]
Duration = Annotated[
    float | None, typer.Option("--duration", metavar="S", callback=_duration, help="Stop after this many seconds.")
]
Once = Annotated[bool, typer.Option("--once", help="Print one frame and exit.")]
Plain = Annotated[bool, typer.Option("--plain", help="Print text; the default when output is not a terminal.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON frame a line.")]
Ascii = Annotated[bool, typer.Option("--ascii", help="Draw with ASCII characters only.")]
_EACH = " Once for all servers, or once for each --url."
ModelOpt = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="MODEL", help="The served model: a preset, a config.json or a hub id." + _EACH),
]
PrecisionOpt = Annotated[
    list[str] | None, typer.Option("--precision", metavar="NAME", help="The precision of its weights." + _EACH)
]
GpusOpt = Annotated[
    list[str] | None, typer.Option("--gpus", metavar="0,1,2,3", help="Its GPUs, by nvidia-smi's numbers." + _EACH)
]
AcceleratorOpt = Annotated[
    list[str] | None, typer.Option("--accelerator", metavar="NAME", help="Its accelerator: a preset or a file." + _EACH)
]
TpOpt = Annotated[list[int] | None, typer.Option("--tp", metavar="N", min=1, help="Its tensor-parallel size." + _EACH)]
BaselineOpt = Annotated[
    Path | None, typer.Option("--baseline", metavar="FILE", help="Compare with a file from run --save-baseline.")
]
NoGpm = Annotated[bool, typer.Option("--no-gpm", help="Leave the GPU's performance counters (GPM) alone.")]
