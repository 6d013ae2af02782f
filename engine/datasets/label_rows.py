"""Row parsing that the label readers share, with errors that name the file and the line."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from guards.boxes import BOX_COLUMNS
from guards.bundle import decode_text
from guards.errors import InputError

_SIZE_COLUMNS = BOX_COLUMNS[3:6]
_MAX_EXACT_INTEGER = 2**53


class TextRow(NamedTuple):
    file_name: str
    line: int
    fields: Sequence[str]

    def make_error(self, cause_and_fix: str) -> InputError:
        return InputError(f"{self.file_name}, line {self.line}: {cause_and_fix}")

    def require_fields(self, field_count: int, layout: str) -> None:
        if len(self.fields) < field_count:
            raise self.make_error(
                f"the row has {len(self.fields)} of its {field_count} values. Write it as {layout}."
            )

    def parse_float(self, column: int, name: str) -> float:
        text = self.fields[column].strip()
        if not is_number(text) or not math.isfinite(value := float(text)):
            raise self.make_error(f"{name} is {text[:40]!r}. Write a finite number, like 4.25.")
        if name in _SIZE_COLUMNS and value <= 0:
            raise self.make_error(f"{name} is {text}. Give a size above 0, or remove the row.")
        return value

    def parse_floats(self, start: int, names: Sequence[str]) -> list[float]:
        return [self.parse_float(column, name) for column, name in enumerate(names, start)]

    def parse_integer(self, column: int, name: str) -> int:
        text = self.fields[column].strip()
        if not is_number(text) or not float(text).is_integer() or abs(float(text)) > _MAX_EXACT_INTEGER:
            raise self.make_error(f"{name} is {text[:40]!r}. Write an integer.")
        return int(float(text))


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def parse_text_rows(data: bytes, file_name: str) -> list[TextRow]:
    """Split whitespace-separated text into rows, skipping blank lines, `#` comments and a header."""
    lines = enumerate(decode_text(data, file_name).splitlines(), 1)
    rows = [
        TextRow(file_name, line_number, fields)
        for line_number, line in lines
        if (fields := line.split("#")[0].split())
    ]
    has_header = rows and len(rows[0].fields) >= len(BOX_COLUMNS) and not any(map(is_number, rows[0].fields))
    return rows[1:] if has_header and not any(field[0].isdigit() for field in rows[0].fields) else rows
