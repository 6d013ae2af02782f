"""`engine transfer` and `engine freeze`: how well local gains predict server gains, by class."""

from typing import get_args

import msgspec

from engine.submission.results.noise import NoiseModel
from engine.submission.results.transfer import (
    MIN_RATE_COUNT,
    ChangeKind,
    Transfer,
    TransferRates,
    find_flipped_classes,
    list_transfers,
    summarise_rates,
)
from engine.workspace.workspace import Workspace
from guards.errors import InputError
from ledger.history import History
from ledger.hypotheses import get_frozen_classes, set_frozen


class ClassTransferStatistics(msgspec.Struct, frozen=True, kw_only=True):
    hidden_objects: int | None
    noise: float | None  # in AP, evaluated at the class's best AP
    changes: int  # measured both locally and by the server
    flips: int
    frozen: str | None  # the reason


class TransferResult(msgspec.Struct, frozen=True, kw_only=True):
    changes: list[Transfer]
    rates: list[TransferRates]
    classes: dict[str, ClassTransferStatistics]
    flagged: list[str]  # classes whose local gain flipped sign
    noise_floor: float  # as a fraction of AP
    rebuilds: int  # sample count of `noise_floor`; if 0, the ECCV 2026 entry's value is used
    notes: list[str]


def transfer(workspace: Workspace) -> TransferResult:
    """Return the transfer rates, the noise estimates and the classes whose gains changed sign."""
    with workspace.database.read() as ledger:
        history, frozen = History.from_ledger(ledger, workspace.track), get_frozen_classes(ledger)
    changes, classes, kinds = list_transfers(history), history.get_classes_with_truth(), get_args(ChangeKind)
    groups = [(None, kind) for kind in kinds] + [(name, kind) for name in classes for kind in (None, *kinds)]
    rates = [
        group_rates for group in groups if (group_rates := summarise_rates(changes, *group)).measurements
    ]
    flagged, noise = find_flipped_classes(changes), NoiseModel(history)
    notes = [
        f"A local gain for {name} flipped sign on the server. To stop changing it: `engine freeze {name}`."
        for name in flagged
        if name not in frozen
    ]
    if not any(group_rates.range for group_rates in rates):
        notes.append(
            f"A range requires {MIN_RATE_COUNT} changes of one class or kind. A change counts once "
            "`engine measure` has scored its upload and the compared upload on the same split."
        )
    class_statistics = {
        name: ClassTransferStatistics(
            hidden_objects=noise.object_counts.get(name),
            noise=next(
                (noise.get_threshold(name, score.value) for score, _ in history.rank_components(name)), None
            ),
            changes=sum(change.part == name for change in changes),
            flips=sum(change.part == name and change.flipped for change in changes),
            frozen=frozen.get(name),
        )
        for name in classes
    }
    return TransferResult(
        changes=changes,
        rates=rates,
        classes=class_statistics,
        flagged=flagged,
        noise_floor=noise.floor,
        rebuilds=noise.rebuild_count,
        notes=notes,
    )


def freeze(workspace: Workspace, class_name: str, reason: str = "frozen by the user") -> dict[str, str]:
    """Freeze a class: tuning and planning skip it, and builds accept only its measured components."""
    return _set_class_frozen(workspace, class_name, True, reason)


def unfreeze(workspace: Workspace, class_name: str, reason: str = "unfrozen by the user") -> dict[str, str]:
    return _set_class_frozen(workspace, class_name, False, reason)


def _set_class_frozen(workspace: Workspace, class_name: str, is_frozen: bool, reason: str) -> dict[str, str]:
    """Return the reason for each frozen class, after the update."""
    name = workspace.track.resolve_class(class_name)
    with workspace.database.write() as ledger:
        if not is_frozen and name not in get_frozen_classes(ledger):
            raise InputError(f"{name} is not frozen. `engine transfer` shows the classes that are.")
        set_frozen(ledger, name, is_frozen, reason.strip() or "no reason was given")
        return get_frozen_classes(ledger)
