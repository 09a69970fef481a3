"""What `predict` and `plan` share: their flags, comma lists, and printing."""

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Annotated, Any

from hbmtop.base import limits
from hbmtop.base.errors import UsageError
from hbmtop.base.text import inert
from hbmtop.cli.flags import Option
from hbmtop.predictor.cases import INPUTS
from hbmtop.predictor.setup import flag

_NUMBER = re.compile(r"-?(0|[1-9]\d*|(0|[1-9]\d*)?\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ASCII = str.maketrans({"×": "x", "µ": "u", "█": "#", "░": "+", "·": "."})


def text_option(metavar: str, about: str) -> Any:
    return Option(metavar=metavar, help=about)


ModelText = Annotated[
    str | None, text_option("MODEL", "A preset, a config.json or its folder, or a hub id. Default: llama-2-70b.")
]
AcceleratorText = Annotated[str | None, text_option("NAME", "A preset or an accelerator file. Default: h100-sxm.")]
KvDtype = Annotated[
    str | None, text_option("NAME", "Precision of the KV cache. Default: the checkpoint's, or 16 bits.")
]
InputLen = Annotated[str | None, text_option("N", "Prompt tokens a request. Default: 512.")]
OutputLen = Annotated[str | None, text_option("N", "Output tokens a request. Default: 512.")]
EngineVersion = Annotated[str | None, text_option("X.Y.Z", "The engine's version. Default: the newest.")]
Utilization = Annotated[str | None, text_option("SHARE", "As in vLLM. Default: that of the version.")]
MaxModelLen = Annotated[str | None, text_option("N", "As in vLLM. Default: the model's, or what the pool holds.")]
MaxNumSeqs = Annotated[str | None, text_option("N", "As in vLLM. Default: its own for the GPU.")]


def _value(name: str, text: str) -> Any:
    if not text:
        raise UsageError(f"{flag(name)} has an empty value.", "Give one value, or a comma list.")
    if INPUTS[name] is str:
        return text
    if not _NUMBER.fullmatch(text):  # the 024 of 1,024 is refused, and not read as a second value
        raise UsageError(f"{flag(name)} cannot be {text[:40]!r}.", "Give a number with no thousands mark, or a list.")
    return float(text)


def parse_lists(flags: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each input that was given."""
    lists: dict[str, list[Any]] = {}
    for name, given in flags.items():
        if name in INPUTS and isinstance(given, str):
            is_path = name in ("model", "accelerator") and os.path.exists(given)  # noqa: PTH110 (never raises)
            items = [given] if is_path else given.split(",")
            lists[name] = list(dict.fromkeys(_value(name, item.strip()) for item in items))
        elif name in INPUTS and given:
            lists[name] = [given]
    if (points := math.prod(map(len, lists.values()))) > limits.SWEEP_POINTS:
        raise UsageError(
            f"The lists make {points:,} cases, over the limit of {limits.SWEEP_POINTS:,}.",
            "Shorten them, or use predict --cases.",
        )
    return lists


def combinations(lists: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def refuse_lists(lists: Mapping[str, list[Any]], why: str, but: Iterable[str] = ()) -> None:
    for name in sorted(lists.keys() - set(but)):
        if len(lists[name]) > 1:
            raise UsageError(f"{flag(name)} takes one value {why}.", "Leave out the commas.")


def print_lines(lines: Iterable[str]) -> None:
    text = "\n".join(map(inert, lines))
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        text = text.translate(_ASCII).encode("ascii", "backslashreplace").decode()
    print(text)
