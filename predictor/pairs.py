"""One number from two. The built-in `max` and `min` take four times as long, and a prediction needs fifty."""


def larger(first: float, second: float) -> float:
    return first if first >= second else second


def smaller(first: float, second: float) -> float:
    return first if first <= second else second


def joined(first: float, second: float, power: float) -> float:
    """Two times that partly overlap: their sum at power 1, and the longer as the power grows."""
    both: float = (first**power + second**power) ** (1 / power)
    return both
