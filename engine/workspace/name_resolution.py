"""Resolution of the names that commands and recipes use: roles, sources, submissions and recipes."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self, cast

from engine.workspace.config import Config
from engine.workspace.workspace import Workspace
from guards.errors import InputError, suggest_closest_match
from guards.track import Track
from ledger.history import History
from ledger.sources import Source, SourceKind, find_source_by_digest_prefix, get_current_sources
from ledger.store import hash_file
from ledger.submissions import Submission
from ledger.transaction import Transaction
from recipes.loader import is_possible_recipe, read_shipped_recipes
from recipes.schema import RecipeError

Origin = Source | Submission
MODEL_KINDS: tuple[SourceKind, ...] = ("detections", "detector")
_IMPORT_COMMANDS = {
    "detections": "engine import detections FILE --name {0}",
    "detector": "engine import detector CHECKPOINT --config YAML --name {0}",
    "synthetic": "engine import synthetic DIR --name {0}",
    "real": "engine import real DIR --name {0}",
}
_PIN_DIGITS = 12
_PINNED_NAME = re.compile(rf".+@([0-9a-f]{{{_PIN_DIGITS}}})")


@dataclass(frozen=True)
class SourceResolver:
    """Name lookup in one snapshot of the ledger. Immutable, so threads can share it."""

    workspace: Workspace
    sources: Mapping[str, Source]
    history: History
    # Finds detections under a name that the snapshot lacks: those that were imported for a split only.
    find_split_detections: Callable[[str], Source | None] = lambda _: None

    @classmethod
    def from_ledger(cls, workspace: Workspace, ledger: Transaction) -> Self:
        return cls(workspace, get_current_sources(ledger), History.from_ledger(ledger, workspace.track))

    @classmethod
    def from_workspace(cls, workspace: Workspace) -> Self:
        with workspace.database.read() as ledger:
            return cls.from_ledger(workspace, ledger)

    @property
    def track(self) -> Track:
        return self.workspace.track

    @cached_property
    def config(self) -> Config:
        return self.workspace.config

    @property
    def prediction_names(self) -> set[str]:
        """The names of the detections sources and the submissions."""
        sources = {name for name, source in self.sources.items() if source.kind == "detections"}
        return sources | set(self.history.submissions)

    def find_origin(self, name: str) -> Origin | None:
        """Return the source or submission with exactly this name. Role bindings do not apply."""
        return self.sources.get(name) or self.history.submissions.get(name)

    def get_bound_names(self, role: str) -> set[str]:
        """Return the names that `role` is bound to, over all classes."""
        return {self.config.resolve_role(role, class_name) for class_name in self.track.classes}

    def resolve_role(self, role: str, part: str, *kinds: SourceKind) -> Origin:
        """Return the origin that `role` is bound to for `part`. A submission matches any kind but real."""
        name = self.config.resolve_role(role, part)
        if source := self.sources.get(name):
            if source.kind in kinds:
                return source
        elif self.history.has_submission(name):
            if "real" not in kinds and part in (submission := self.history.get_submission(name)).parts:
                return submission
        elif "detections" in kinds and (source := self.find_split_detections(name)):
            return source
        raise self._create_role_error(role, name, kinds)

    def resolve_model(self, role: str, class_name: str) -> Origin:
        return self.resolve_role(role, class_name, *MODEL_KINDS)

    def resolve_real_source(self, role: str, part: str) -> Source:
        return cast(Source, self.resolve_role(role, part, "real"))

    def resolve_dataset(self, name: str, location: str) -> Source:
        """Return a dataset by its current name, or by a pinned name, which also finds a superseded one."""
        datasets = {
            key: source for key, source in self.sources.items() if source.kind in ("real", "synthetic")
        }
        pinned = {format_pinned_name(key, source.digest): source for key, source in datasets.items()}
        if dataset := datasets.get(name) or pinned.get(name):
            return dataset
        if match := _PINNED_NAME.fullmatch(name):
            with self.workspace.database.read() as ledger:
                if dataset := find_source_by_digest_prefix(ledger, match[1]):
                    return dataset
        raise RecipeError(
            f"{location}: this workspace has no dataset '{name}'. {suggest_closest_match(name, datasets)}"
        )

    def is_submission_name(self, subject: str | Path) -> bool:
        """Return whether `subject` names a submission. A `Path` always means a file."""
        return isinstance(subject, str) and self.history.has_submission(subject)

    def require_recipe_name(self, name: str, *, accepts_models: bool = False) -> None:
        """Raise unless `name`, which matched nothing in the ledger, can be a recipe."""
        if is_possible_recipe(name):
            return
        models = [
            key for key, source in self.sources.items() if accepts_models and source.kind in MODEL_KINDS
        ]
        expected = "source, submission or recipe" if accepts_models else "submission or recipe"
        choices = [*models, *self.history.submissions, *read_shipped_recipes()]
        raise InputError(f"'{name}' is not a {expected}. {suggest_closest_match(name, choices)}")

    def _create_role_error(self, role: str, name: str, kinds: Sequence[SourceKind]) -> InputError:
        candidates = [source.name for source in self.sources.values() if source.kind in kinds]
        subject = f"'{name}'" if name == role else f"'{name}', which engine.toml binds to '{role}',"
        is_in_use = self.find_origin(name) is not None
        cause = f"is not a {' or '.join(kinds)} source" if is_in_use else "has not been imported"
        commands = [f"`{_IMPORT_COMMANDS[kind].format('NAME' if is_in_use else name)}`" for kind in kinds]
        hint = (
            f" To use another source, run `engine bind {role} SOURCE`. "
            f"{suggest_closest_match(name, candidates)}"
        )
        return InputError(f"{subject} {cause}. Run {' or '.join(commands)}.{hint if candidates else ''}")


def format_pinned_name(name: str, digest: str) -> str:
    """Return `NAME@DIGEST`. A bare name can be reused, as when a split is imported again."""
    return f"{name}@{digest[:_PIN_DIGITS]}"


def find_submission(
    history: History, zip_or_name: str | Path, *, to_record: bool = False
) -> Submission | Path:
    """Return the submission with this name or zip content, or the path of an unrecorded zip."""
    text, path = str(zip_or_name), Path(zip_or_name)
    # Unlike Path's, these functions return False for a name that exceeds the file name limit.
    is_file, exists = os.path.isfile(text), os.path.exists(text)  # noqa: PTH110, PTH113
    zip_matches = history.find_submissions_by_zip(hash_file(path)) if is_file else []
    if history.has_submission(text):
        named = history.get_submission(text, to_record=to_record)
        if is_file and named not in zip_matches and path.suffix == ".zip":
            raise InputError(
                f"'{path}' names a submission and also a different file. Write ./{path} for the file."
            )
        return named
    if not exists:
        raise InputError(
            f"'{text}' is neither a submission nor a file. {suggest_closest_match(text, history.submissions)}"
        )
    # One zip can have several names. Verdicts need the one that it was built as, with its base.
    return max(
        zip_matches, key=lambda match: (match.name == path.stem, match.base_id is not None), default=path
    )


def require_submission(history: History, zip_or_name: str | Path) -> Submission:
    if isinstance(result := find_submission(history, zip_or_name), Path):
        raise InputError(f"The ledger has not seen {result}. Run `engine import submission` on it first.")
    return result
