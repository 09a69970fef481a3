"""A plain-text table, for paths that must not import Rich."""

from collections.abc import Collection, Sequence


def grid(rows: Sequence[Sequence[str]], left: Collection[int] = ()) -> list[str]:
    """One line a row. Columns are set to the right, but for those whose numbers are in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if index in left else str.rjust for index in range(len(widths))]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip() for row in rows
    ]
