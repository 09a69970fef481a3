"""Arithmetic on figures that may be missing."""


def rounded(value: float | None, digits: int = 2) -> float | None:
    """Frames hold rounded values, so that a recording gives back exactly what was seen."""
    return None if value is None else round(float(value), digits)


def ratio(amount: float | None, per: float | None, factor: float = 1.0) -> float | None:
    return None if amount is None or not per else amount / per * factor
