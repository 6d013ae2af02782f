"""engine.toml: the team, the gate's margin, and the source that is bound to each role."""

import tomllib
from pathlib import Path
from typing import Annotated

import msgspec

from guards.bundle import decode_text
from guards.errors import InputError, suggest_closest_match
from guards.limits import MAX_TEXT_BYTES, read_limited_bytes
from guards.track import Track

DEFAULT_MARGIN = 20


class Config(msgspec.Struct, frozen=True):
    team: Annotated[str, msgspec.Meta(pattern=r"\S")]
    margin: Annotated[int, msgspec.Meta(ge=0)] = DEFAULT_MARGIN
    roles: dict[str, str | dict[str, str]] = {}  # role to source, or class to its own table of roles

    def resolve_role(self, role: str, part: str) -> str:
        """Return the source that is bound to `role` for `part`. An unbound role resolves to its own name."""
        tables = [table for name, table in self.roles.items() if name.lower() == part.lower()]
        bindings = (table.get(role) for table in (*tables, self.roles) if isinstance(table, dict))
        return next((source for source in bindings if isinstance(source, str)), role)


def read_config(path: Path, track: Track) -> Config:
    try:
        document = tomllib.loads(decode_text(read_limited_bytes(path, MAX_TEXT_BYTES), path))
        for key in document.keys() - Config.__struct_fields__:
            raise InputError(
                f"{path}: {key}: unknown key. {suggest_closest_match(key, Config.__struct_fields__)}"
            )
        config = msgspec.convert(document, Config)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{path}: {error}. Correct the file.") from error
    for name, value in config.roles.items():
        if isinstance(value, dict) and track.find_class(name) is None:
            raise InputError(
                f"{path}: roles.{name}: not a class. {suggest_closest_match(name, track.classes)}"
            )
        if name in Config.__struct_fields__:
            raise InputError(f"{path}: roles.{name}: not a role. Move it above the first [table].")
    return config


def format_default_config(team: str) -> str:
    import tomlkit

    return (
        f"team = {tomlkit.item(team).as_string()}\n\n"
        "# Real frames within this many frames of a forbidden one are refused too, as near-duplicates.\n"
        f"margin = {DEFAULT_MARGIN}\n\n"
        "# The source that is bound to each role that a recipe names. `engine bind` edits this.\n"
        "[roles]\n"
    )


def with_binding(text: str, role: str, source: str, class_name: str | None) -> str:
    """Return the config text with `role` bound to `source`, preserving comments."""
    import tomlkit

    document = tomlkit.parse(text)
    table = document.setdefault("roles", {})
    if class_name:
        table = table.setdefault(
            next((key for key in table if key.lower() == class_name.lower()), class_name), {}
        )
    table[role] = source
    return tomlkit.dumps(document)
