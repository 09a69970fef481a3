"""The 80% range of an expected value."""

from dataclasses import dataclass

from hbmtop.predictor.setup import Setup


@dataclass(frozen=True, slots=True)
class Range:
    """Multipliers of the expected tokens/s."""

    low: float
    high: float
    extrapolated: bool


def expected_range(setup: Setup, batch: float, context: float) -> Range:
    if setup.accelerator.family is None or (setup.precision == "int4" and batch > 8):
        return Range(0.7, 1.35, True)
    return Range(0.85, 1.15, False)


def slow_below(expected: Range) -> float:
    """The speed under which a live server is called slow."""
    return min(0.62, 0.9 * expected.low)
