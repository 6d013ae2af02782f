"""Table and number formatting for the terminal."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from click import echo, style

_PIPE_WIDTH = 10_000  # so that each row is one line


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [header, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH
    if all(line.isascii() and line.isprintable() and len(line) <= max_width for line in lines):
        echo("\n".join([style(lines[0], bold=True), *lines[1:]]))
    else:
        _print_wrapped_table(header, cells[1:], max_width)


def _print_wrapped_table(header: Sequence[str], rows: Iterable[Sequence[str]], width: int) -> None:
    """Print with Rich, which wraps lines and measures non-ASCII text, but takes about 1 ms per row."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(name), overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=width).print(table)


def format_fixed(value: float | None, decimals: int = 4) -> str | None:
    return None if value is None else f"{value:.{decimals}f}"


def format_signed(value: float | None, decimals: int = 4) -> str | None:
    return None if value is None else f"{value:+.{decimals}f}"
