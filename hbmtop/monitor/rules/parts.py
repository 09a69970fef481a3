"""What is normal for a kind of GPU, by the name that NVML gives it."""

import re
from functools import lru_cache


def _described(name: str | None) -> str:
    """The name, with its preset's name and kind of memory. A healthy box never asks, and so never loads the presets."""
    from hbmtop.predictor.accelerators import match_nvml_name

    preset = match_nvml_name(name or "")
    return f"{preset.memory_kind} {preset.name} {name}" if preset else str(name)


@lru_cache(maxsize=64)
def has_hbm(name: str | None) -> bool:
    """Such a part keeps its memory clock and its PCIe lanes when idle. A GDDR card lowers both to save power."""
    return "HBM" in _described(name)


@lru_cache(maxsize=64)
def is_sxm(name: str | None) -> bool:
    """On a baseboard every NVLink is wired. On a PCIe card, a link with no bridge is down and that is normal."""
    return bool(re.search(r"SXM|\b[HB][23]00$", _described(name)))


@lru_cache(maxsize=64)
def is_superchip(name: str | None) -> bool:
    """Its host link is NVLink-C2C, and the PCIe link that NVML reports means nothing."""
    return bool(re.search(r"\b(GH|GB)\d|Orin|Thor", name or ""))
