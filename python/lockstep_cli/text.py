"""Tables for terminals."""

from collections.abc import Sequence

from lockstep._extension import core


def table(rows: Sequence[Sequence[object]]) -> str:
    """Left-aligned columns."""
    cells = [[core.printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
