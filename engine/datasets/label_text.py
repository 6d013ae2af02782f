"""One frame's labels as text, in the format of the twin and of OpenPCDet's custom layout."""

from engine.datasets.label_rows import TextRow, is_number, parse_text_rows
from engine.structures.labels import NO_ACTOR, Labels
from guards.boxes import BOX_COLUMNS

_CLASS_COLUMN, _ACTOR_COLUMN = 7, 8
_ROW_FORMAT = "`x y z length width height yaw Class`, with spaces between"


def parse_labels(data: bytes, file_name: str) -> Labels:
    """Parse rows of `x y z length width height yaw Class [actor_id]`. An empty file is an empty frame."""
    parsed = [_parse_row(row) for row in parse_text_rows(data, file_name)]
    return Labels.from_arrays(*zip(*parsed, strict=True))


def format_labels(labels: Labels, *, actors: bool) -> str:
    """Format labels so that every float64 round-trips exactly. `actors` adds the actor id column."""
    rows = zip(labels.box.tolist(), labels.name.tolist(), labels.actor.tolist(), strict=True)
    return "".join(
        " ".join([*map(repr, box), name, *([str(actor)] if actors else [])]) + "\n"
        for box, name, actor in rows
    )


def _parse_row(row: TextRow) -> tuple[list[float], str, int]:
    row.require_fields(_CLASS_COLUMN + 1, _ROW_FORMAT)
    box, name = row.parse_floats(0, BOX_COLUMNS), row.fields[_CLASS_COLUMN]
    if is_number(name):
        raise row.make_error(f"the class is the number {name}, not a name. Write the row as {_ROW_FORMAT}.")
    return (
        box,
        name,
        row.parse_integer(_ACTOR_COLUMN, "the actor id") if len(row.fields) > _ACTOR_COLUMN else NO_ACTOR,
    )
