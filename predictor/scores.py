"""How far predictions are from measurements."""

import math
from collections.abc import Sequence


def error(predicted: float | None, measured: float) -> float:
    """|predicted / measured - 1|. No answer is as wrong as an answer of 0."""
    return abs((predicted or 0) / measured - 1)


def quantile(values: Sequence[float], share: float) -> float:
    """With linear interpolation, as numpy's."""
    ordered = sorted(values)
    place = share * (len(ordered) - 1)
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)


def score(errors: Sequence[float]) -> str:
    """The median and the 90th percentile, in percent."""
    return f"{quantile(errors, 0.5) * 100:.1f} / {quantile(errors, 0.9) * 100:.1f}" if errors else "-"
