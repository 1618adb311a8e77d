"""Plain-text tables."""

from collections.abc import Sequence


def columns(lines: Sequence[Sequence[str]]) -> str:
    """Align cells: the first column to the left, and the others, which hold figures, to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)
