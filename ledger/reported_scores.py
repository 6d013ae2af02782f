"""Parser for the server's response to an upload, from a file or the command line, with score precisions."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from pathlib import Path
from typing import Any

from guards import score_formula as keys
from guards.bundle import decode_text, open_bundle
from guards.errors import InputError, suggest_closest_match
from guards.limits import MAX_TEXT_BYTES, read_limited_bytes
from guards.score_formula import ReportedScore
from guards.track import Track

_RESULTS_PAGE_DECIMALS = 4
_SHORT_NAMES = {"combined": keys.COMBINED, "detection": keys.DETECTION, "realism": keys.REALISM}


@lru_cache(1 << 14)  # most scores are controls, which repeat
def make_reported_score(value: float, decimals: int) -> ReportedScore:
    return ReportedScore(value, 0.5 * 10.0**-decimals)


def get_decimals(score: ReportedScore) -> int:
    return round(-math.log10(2 * score.tolerance))


@dataclass(frozen=True)
class ServerResponse:
    origin: str
    text: str  # the unparsed input
    rejection: str | None = None  # the server's message, if it rejected the upload
    values: dict[str, tuple[float, int]] = field(default_factory=dict)  # value and decimals, by server key
    nulls: frozenset[str] = frozenset()  # the AP keys of classes without ground truth
    ignored: tuple[str, ...] = ()

    @property
    def scores(self) -> dict[str, ReportedScore]:
        return {key: make_reported_score(*value) for key, value in self.values.items()}


def read_scores(path: Path, track: Track, decimals: int | None = None) -> ServerResponse:
    """Parse scores.json, or the scoring-output zip or directory that contains it."""
    if path.is_dir() or path.suffix.lower() == ".zip":
        with open_bundle(path) as bundle:
            if len(members := bundle.find_members("scores.json")) != 1:
                raise InputError(
                    f"{path} holds {len(members)} files named scores.json. Give one scoring output."
                )
            data = bundle.read(members[0], MAX_TEXT_BYTES)
    else:
        data = read_limited_bytes(path, MAX_TEXT_BYTES)
    text = decode_text(data, path)
    try:
        pairs = json.loads(text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Give the server's scores.json.") from error
    if not isinstance(pairs, tuple):
        raise InputError(f"{path} is not a JSON object. Give the server's scores.json.")
    _reject_engine_output(path, {name for name, _ in pairs})
    return _parse_response(pairs, str(path), text, track, decimals, is_manual=False)


def _reject_engine_output(path: Path, names: set[str]) -> None:
    """Reject the output of `score`, `predict` or `build`, which has the server's keys and some others."""
    if f"tie_range_{keys.AP}" in names:
        raise InputError(
            f"{path} holds local scores from `engine score`, and `record` takes only the server's. Store "
            "local scores with `engine measure SUBMISSION --split NAME [CLASS=AP]...`."
        )
    if names & {"unmeasured", "forecast"}:
        raise InputError(f"{path} holds the engine's forecast, not a result. Give the server's scores.json.")


def parse_score_assignments(
    assignments: Sequence[str], track: Track, decimals: int | None = None
) -> ServerResponse:
    """Parse assignments such as `Car=0.6430`. The number of digits gives the precision."""
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"'{assignment}' is not KEY=VALUE. Type values like Car=0.6430, with no spaces.")
    pairs = [assignment.rpartition("=")[::2] for assignment in assignments]
    return _parse_response(pairs, "the typed values", " ".join(assignments), track, decimals, is_manual=True)


def _parse_response(
    pairs: Iterable[tuple[str, Any]],
    origin: str,
    text: str,
    track: Track,
    decimals: int | None,
    is_manual: bool,
) -> ServerResponse:
    names = {**_SHORT_NAMES, "mAP": keys.MEAN_AP, **{name: keys.get_ap_key(name) for name in track.classes}}
    names |= {key: key for key in (*keys.list_server_keys(track), keys.VALID, keys.ERROR)}
    key_by_lowercase = {name.lower(): key for name, key in names.items()}
    raw_values: dict[str, Any] = {}
    ignored = []
    for name, value in pairs:
        if key := key_by_lowercase.get(name.strip().lower()):
            if raw_values.setdefault(key, value) != value:
                raise InputError(
                    f"{origin}: {key} is given twice, with different values. Keep the right one."
                )
        elif name.lower().startswith(keys.AP.lower()):
            raise InputError(
                f"{origin}: {name} is for a class that {track.name} does not have, so these scores belong to "
                "another track. Record them in that track's workspace."
            )
        elif name == keys.SIMULATED:
            if value and not track.simulated:
                raise InputError(
                    f"{origin} holds the practice server's simulated scores, and {track.name} is a real "
                    "track. Record them in the practice workspace."
                )
        elif is_manual:
            raise InputError(
                f"{origin}: '{name}' is not a score of {track.name}. {suggest_closest_match(name, names)}"
            )
        else:
            ignored.append(name)

    message = raw_values.pop(keys.ERROR, None)
    numbers = {key: _parse_number(value, key, origin) for key, value in raw_values.items()}
    valid = numbers.pop(keys.VALID, None)
    if valid == 0 or (valid is None and (message or _is_implicit_rejection(numbers))):
        return ServerResponse(origin, text, rejection=str(message or "no reason was given"))

    present = {key: number for key, number in numbers.items() if number is not None}
    if not present:
        raise InputError(
            f"{origin} holds no scores. Give the server's scores.json, or values like Car=0.6430."
        )
    for key, number in present.items():
        _check_range(key, number, origin)
    decimals_by_key = _infer_decimals(present, track, decimals, from_file=not is_manual)
    values = {key: (float(number), decimals_by_key[key]) for key, number in present.items()}
    nulls = frozenset(key for key in numbers.keys() - present.keys() if key.startswith(keys.AP))
    return ServerResponse(origin, text, None, values, nulls, tuple(ignored))


def _parse_number(value: Any, key: str, origin: str) -> Decimal | None:
    if value is None or str(value).strip().lower() in ("null", "none"):
        return None
    try:
        number = Decimal(value) if isinstance(value, str | bool) else None
    except InvalidOperation:
        number = None
    if number is None or number.is_nan():
        raise InputError(f"{origin}: {key} is {value!r}, not a number. Write it like 0.6430, or null.")
    return number


def _is_implicit_rejection(numbers: dict[str, Decimal | None]) -> bool:
    """Detect a rejection as the results page shows it: only as zero scores and infinite distances."""
    distances = [number for key in keys.DISTANCES if (number := numbers.get(key)) is not None]
    if any(number for key, number in numbers.items() if key not in keys.DISTANCES):
        return False
    if any(number.is_infinite() for number in distances):
        return True
    return not any(distances) and 0 in (numbers.get(keys.COMBINED), numbers.get(keys.REALISM))


def _check_range(key: str, number: Decimal, origin: str) -> None:
    # The MMD estimate is unbiased, so it can be negative, and rounding can leave FPD just under zero.
    low, high = (-2 if key in ("MMD", "FPD") else 0, 1e30) if key in keys.DISTANCES else (0, 1)
    if not low <= number <= high:
        fix = "Check the value" if key in keys.DISTANCES else "Scores lie in [0, 1]; write 64.3% as 0.6430"
        raise InputError(f"{origin}: {key} cannot be {number}. {fix}.")


def _infer_decimals(
    numbers: dict[str, Decimal], track: Track, decimals: int | None, from_file: bool
) -> dict[str, int]:
    """Infer each score's decimals from all the scores, since trailing zeros are dropped, as in 0.643."""
    written_decimals = {key: -int(number.as_tuple().exponent) for key, number in numbers.items()}
    max_decimals = {key: keys.get_server_decimals(key) for key in numbers}
    if decimals is not None:
        return {
            key: max(decimals, min(written_decimals[key], max_decimals[key])) if key == "MMD" else decimals
            for key in numbers
        }
    long_count = sum(
        decimal_count > _RESULTS_PAGE_DECIMALS
        for key, decimal_count in written_decimals.items()
        if key != "MMD"
    )
    is_complete = all(key in numbers for key in keys.SUMMARY_KEYS)
    if from_file and long_count and (is_complete or long_count > len(numbers) / 2):
        return max_decimals
    return {
        key: min(max(written_decimals[key], _RESULTS_PAGE_DECIMALS), max_decimals[key]) for key in numbers
    }
