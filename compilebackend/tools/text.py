"""Numbers and tables as the tools print them."""

from __future__ import annotations

import io
from collections.abc import Sequence

TABLE_COLUMNS = 1000  # characters: a table is never wrapped or cut


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, "us", "ms", "s")


def amount(size: int) -> str:
    return f"{size} B" if size < 1000 else _scaled(size / 1000, "kB", "MB", "GB")


def _scaled(value: float, unit: str, *larger: str) -> str:
    """To three digits. Each unit is a thousand of the one before."""
    if larger and value >= 999.5:
        return _scaled(value / 1000, *larger)
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f} {unit}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. A column with nothing under its heading is left out."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    head, *body = zip(*(column for column in zip(*rows) if any(column[1:])))
    grid = Table(head[0], *(Column(name, justify="right") for name in head[1:]), box=None, pad_edge=False)
    for row in body:
        grid.add_row(*map(Text, row))  # or brackets would be markup
    out = io.StringIO()
    Console(file=out, width=TABLE_COLUMNS, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(map(str.rstrip, out.getvalue().splitlines()))
