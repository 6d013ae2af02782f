"""Transfer rates from local gains to server gains, and the AP estimates that they give."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Literal

import msgspec

from engine.submission.results.noise import NoiseModel
from engine.submission.results.verdicts import compute_all_verdicts
from guards.errors import format_count
from guards.track import Bounds
from ledger.analyses import LocalScore
from ledger.history import History
from ledger.submissions import Submission

ChangeKind = Literal["geometry", "score", "mixed"]
MIN_RATE_COUNT = 4
_MIN_LOCAL_GAIN = 0.01  # relative; with a smaller divisor, noise dominates the rate


class Transfer(msgspec.Struct, frozen=True, kw_only=True):
    """One change to one class, measured on a split and by the server. Gains are in AP."""

    part: str
    kind: ChangeKind
    submission: str
    against: str
    split: str
    local_gain: float
    server_gain: float
    rate: float | None  # the server's relative gain over the local one; None if that was under 1%
    flipped: bool
    within_noise: bool


class TransferRates(msgspec.Struct, frozen=True):
    part: str | None  # None for all classes
    kind: ChangeKind | None  # None for all kinds
    measurements: int
    range: Bounds | None  # None with fewer than `MIN_RATE_COUNT` measurements

    def __str__(self) -> str:
        changes = " ".join(filter(None, (self.part, self.kind, "change")))
        span = "unknown" if self.range is None else "{:.0%} to {:.0%}".format(*self.range)
        return f"{span}, from {format_count(self.measurements, changes)}"


class ApEstimate(msgspec.Struct, frozen=True):
    range: Bounds  # of the server's AP
    against: str  # the submission that the estimate is relative to
    split: str
    local_gain: float
    rates: TransferRates


def list_transfers(history: History) -> list[Transfer]:
    """Return the changes with a local and a server gain. Only a component's first measurement counts."""
    changes, seen, floor, verdicts_by_upload = (
        [],
        set[str](),
        NoiseModel(history).floor,
        compute_all_verdicts(history),
    )
    for upload in history.valid_uploads:
        parts = upload.submission.parts
        for name, verdict in verdicts_by_upload[upload.id].items():
            if verdict.score is None or parts[name].measured_as in seen:
                continue
            seen.add(parts[name].measured_as)
            if verdict.role != "change" or not verdict.against or verdict.before is None:
                continue
            before = history.submissions[verdict.against].parts[name]
            if not (pair := _find_common_split_scores(history, before.measured_as, parts[name].measured_as)):
                continue
            local_delta, server_delta = pair[1].value - pair[0].value, verdict.score - verdict.before
            has_rate = verdict.before > 0 and abs(local_delta) >= _MIN_LOCAL_GAIN * pair[0].value > 0
            is_below_floor = (
                abs(local_delta) <= floor * pair[0].value and abs(server_delta) <= floor * verdict.before
            )
            changes.append(
                Transfer(
                    part=name,
                    kind=_classify_change(*pair),
                    submission=upload.submission.name,
                    against=verdict.against,
                    split=pair[1].split,
                    local_gain=local_delta,
                    server_gain=server_delta,
                    rate=(server_delta / verdict.before) / (local_delta / pair[0].value)
                    if has_rate
                    else None,
                    flipped=local_delta * server_delta < 0
                    and verdict.verdict != "same"
                    and not is_below_floor,
                    within_noise=verdict.within_noise,
                )
            )
    return changes


def summarise_rates(changes: Sequence[Transfer], part: str | None, kind: ChangeKind | None) -> TransferRates:
    rates = [
        change.rate
        for change in changes
        if change.rate is not None and part in (None, change.part) and kind in (None, change.kind)
    ]
    return TransferRates(
        part, kind, len(rates), (min(rates), max(rates)) if len(rates) >= MIN_RATE_COUNT else None
    )


def find_flipped_classes(changes: Sequence[Transfer]) -> list[str]:
    return [*dict.fromkeys(change.part for change in changes if change.flipped)]


def estimate_server_ap(
    history: History, changes: Sequence[Transfer], class_name: str, measured_as: str, base: Submission | None
) -> ApEstimate | None:
    """Estimate an unmeasured class's server AP from its local gain, or return None.

    The reference is the base's component, as in a verdict, or else the best one that has a rate range.
    """
    has_flipped, get_rates = (
        class_name in find_flipped_classes(changes),
        cache(partial(summarise_rates, changes)),
    )
    base_identity = base.parts[class_name].measured_as if base and class_name in base.parts else None
    base_first = sorted(
        history.rank_components(class_name), key=lambda entry: entry[1].component.measured_as != base_identity
    )
    for score, measured in base_first:
        pair = _find_common_split_scores(history, measured.component.measured_as, measured_as)
        if not pair or not pair[0].value or not score.value:
            continue
        groups = [(class_name, _classify_change(*pair)), (None, _classify_change(*pair)), (class_name, None)]
        if has_flipped:
            del groups[1]  # other classes' rates do not apply to a class whose gain changed sign
        for rates in (get_rates(*group) for group in groups):
            if rates.range:
                relative_gain = pair[1].value / pair[0].value - 1
                bounds = sorted(score.value * (1 + rate * relative_gain) for rate in rates.range)
                padding = max(
                    NoiseModel(history).get_threshold(class_name, score.value) - (bounds[1] - bounds[0]) / 2,
                    0,
                )
                low, high = (
                    min(max(bound, 0.0), 1.0) for bound in (bounds[0] - padding, bounds[1] + padding)
                )
                gain = pair[1].value - pair[0].value
                return ApEstimate((low, high), measured.submission.name, pair[1].split, gain, rates)
    return None


def compute_local_gain(history: History, before: str, after: str) -> float | None:
    pair = _find_common_split_scores(history, before, after)
    return pair[1].value - pair[0].value if pair else None


def _find_common_split_scores(
    history: History, before: str, after: str
) -> tuple[LocalScore, LocalScore] | None:
    """Return both components' scores on a common split, preferring one that neither was fitted on."""
    first, second = history.local_scores.get(before, {}), history.local_scores.get(after, {})
    pairs = [(first[split], second[split]) for split in second if split in first]
    return min(pairs, key=lambda pair: (pair[1].fitted, pair[0].fitted), default=None)


def _classify_change(before: LocalScore, after: LocalScore) -> ChangeKind:
    same_geometry, same_ranking = before.geometry == after.geometry, before.ranking == after.ranking
    return "mixed" if same_geometry == same_ranking else "score" if same_geometry else "geometry"
