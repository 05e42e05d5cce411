"""Lays out text in columns."""

from collections.abc import Iterable, Sequence


def table(rows: Iterable[Sequence[str]]) -> str:
    """Aligned columns that are never cut, so an id can be copied whole and a script can read them."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def indented(lines: Iterable[Sequence[str]]) -> str:
    """The table that stands below a heading."""
    return table(("", *line) for line in lines)


def _printable(text: str) -> str:
    """A file's name or a row's model must not send escape sequences to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
