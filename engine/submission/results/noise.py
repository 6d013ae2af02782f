"""The noise threshold below which a change in a class's AP is not significant."""

import math
from collections import defaultdict

from ledger.history import History

DEFAULT_NOISE_FLOOR = 0.015  # from the ECCV 2026 entry, for parts that were rebuilt instead of carried
SMALL_CLASS_OBJECT_LIMIT = 200


class NoiseModel:
    def __init__(self, history: History) -> None:
        differences = _compute_rebuild_differences(history)
        self.floor = max(differences, default=DEFAULT_NOISE_FLOOR)  # as a fraction of AP
        self.rebuild_count = len(differences)
        self.object_counts = _estimate_object_counts(history) | history.track.truth_counts

    def get_threshold(self, class_name: str, ap: float) -> float:
        """Return the noise in AP. With few objects, it is at least the binomial standard error."""
        object_count = self.object_counts.get(class_name, 0)
        return max(
            self.floor * ap,
            math.sqrt(ap * (1 - ap) / object_count) if 0 < object_count < SMALL_CLASS_OBJECT_LIMIT else 0,
        )


def _compute_rebuild_differences(history: History) -> list[float]:
    """Return the relative AP differences of measured components with the same inputs and stages."""
    differences = []
    for identities in history.rebuilds:
        scores = (
            history.measured[identity].get_score(history.track)
            for identity in identities
            if identity in history.measured
        )
        if len(aps := [score.value for score in scores if score]) > 1 and max(aps) > 0:
            differences.append(1 - min(aps) / max(aps))
    return differences


def _estimate_object_counts(history: History) -> dict[str, int]:
    """Estimate each class's object count in the test frames from its mean count per split frame."""
    rates: defaultdict[str, set[float]] = defaultdict(set)
    for score in (score for splits in history.local_scores.values() for score in splits.values()):
        if score.objects_per_frame:
            rates[score.part].add(score.objects_per_frame)
    frame_count = len(history.track.test_ids)
    return {
        name: max(round(frame_count * sum(class_rates) / len(class_rates)), 1)
        for name, class_rates in rates.items()
    }
