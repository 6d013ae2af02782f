"""A directory with a config file, the ledger and its store. Internal paths are relative, so it can move."""

from functools import partial
from pathlib import Path

import msgspec

from engine.workspace.config import Config, read_config, with_binding
from guards.bundle import decode_text
from guards.errors import InputError, suggest_closest_match
from guards.limits import MAX_FILE_BYTES, read_limited_bytes
from guards.track import Track
from ledger.database import Database
from ledger.history import History, update_attributions
from ledger.names import get_used_names
from ledger.store import Store, write_durably

CONFIG_FILE, TRACK_FILE, LEDGER_FILE = "engine.toml", "track.json", "ledger.duckdb"
OBJECTS_DIRECTORY = "objects"
CACHE_DIRECTORY = "cache"


class Workspace:
    def __init__(self, root: Path | str) -> None:
        self.root = Path(root).resolve()
        if not (self.root / CONFIG_FILE).is_file():
            raise _make_no_workspace_error(f"{self.root} is not a workspace")
        self.track = read_track(self.root)
        # A migration can reorder uploads, and SQL reads their stored attributions.
        self.database = Database(self.root / LEDGER_FILE, partial(update_attributions, track=self.track))
        self.store = Store(self.root / OBJECTS_DIRECTORY)

    @classmethod
    def find_enclosing(cls, start: Path | str = ".") -> "Workspace | None":
        """Return the nearest workspace at or above `start`, or None."""
        directory = Path(start).resolve()
        return next(
            (
                cls(candidate)
                for candidate in (directory, *directory.parents)
                if (candidate / CONFIG_FILE).is_file()
            ),
            None,
        )

    @classmethod
    def find(cls, start: Path | str = ".") -> "Workspace":
        if (workspace := cls.find_enclosing(start)) is None:
            raise _make_no_workspace_error(f"{Path(start).resolve()} is not inside a workspace")
        return workspace

    @property
    def config(self) -> Config:
        """The config, read on every access so that a long-running program sees edits."""
        return read_config(self.root / CONFIG_FILE, self.track)

    def to_recorded_path(self, path: Path) -> str:
        """Return `path` as the ledger stores it: relative to the root if inside it, or else absolute."""
        path = path.parent.resolve() / path.name
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)

    def load_history(self) -> History:
        with self.database.read() as ledger:
            return History.from_ledger(ledger, self.track)

    def bind(self, role: str, source: str, class_name: str | None = None) -> Config:
        """Bind `role` to `source` in every recipe, for one class or for all."""
        if self.track.find_class(role) or role in self.config.__struct_fields__:
            raise InputError(f"'{role}' cannot be a role. The shipped recipes use detector, twin and real.")
        path = self.root / CONFIG_FILE
        canonical_class = self.track.resolve_class(class_name) if class_name else None
        with self.database.write() as ledger:  # the ledger's lock serialises edits of the file
            if source not in (names := get_used_names(ledger)):
                raise InputError(f"No source is called '{source}'. {suggest_closest_match(source, names)}")
            text = with_binding(decode_text(path.read_bytes(), path), role, source, canonical_class)
            write_durably(path, text.encode())
        return self.config


def read_track(root: Path) -> Track:
    path = root / TRACK_FILE
    try:
        return msgspec.json.decode(decode_text(read_limited_bytes(path, MAX_FILE_BYTES), path), type=Track)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}. Correct the file.") from error


def _make_no_workspace_error(cause: str) -> InputError:
    return InputError(f"{cause}. Change into one, or make one: engine init DIR --kit KIT --team NAME")
