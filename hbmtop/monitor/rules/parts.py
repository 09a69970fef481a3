"""What is normal for a kind of GPU, by the name that NVML gives it."""

import re
from functools import lru_cache

from hbmtop.predictor.accelerators import match_nvml_name


@lru_cache(maxsize=64)
def has_hbm(name: str | None) -> bool:
    """Such a part keeps its memory clock and its PCIe lanes when idle. A GDDR card lowers both to save power."""
    preset = match_nvml_name(name or "")
    return "HBM" in f"{name} {preset.memory_kind if preset else ''}"


@lru_cache(maxsize=64)
def is_sxm(name: str | None) -> bool:
    """On a baseboard every NVLink is wired. On a PCIe card, a link with no bridge is down and that is normal."""
    preset = match_nvml_name(name or "")
    return bool(re.search(r"SXM|\b[HB][23]00$", f"{preset.name if preset else ''} {name}"))


@lru_cache(maxsize=64)
def is_superchip(name: str | None) -> bool:
    """Its host link is NVLink-C2C, and the PCIe link that NVML reports means nothing."""
    return bool(re.search(r"\b(GH|GB)\d|Orin|Thor", name or ""))
