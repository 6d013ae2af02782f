import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.archive import read_archive
from guards.boxes import Boxes
from guards.identity import compute_class_identity
from guards.predictions import encode_predictions, parse_predictions
from tests.support import toy

FRAME = "synthetic/0002.bin"
POINTS = toy.make_cloud(3, 1200)


def with_first_box(**changes):
    document = toy.make_predictions()
    entry = document["001100"][0] | changes
    document["001100"][0] = {key: value for key, value in entry.items() if value is not ...}
    return {"predictions.json": json.dumps(document).encode()}


def replace_in_predictions(old, new):
    return {"predictions.json": toy.make_zip_members()["predictions.json"].replace(old, new, 1)}


def add_intensity(points):
    return np.column_stack([points, np.linspace(0, 1, len(points))]).astype("<f4").tobytes()


FAULTS = {
    "no predictions": ({"predictions.json": None}, "rejected", "missing-file"),
    "not JSON": ({"predictions.json": b"{"}, "rejected", "unreadable"),
    "a list": ({"predictions.json": b"[]"}, "rejected", "unreadable"),
    "deep nesting": ({"predictions.json": b"[" * 100_000}, "rejected", "unreadable"),
    "UTF-16": ({"predictions.json": "{}".encode("utf-16")}, "rejected", "unreadable"),
    "byte-order mark": (replace_in_predictions(b"{", b"\xef\xbb\xbf{"), "rejected", "byte-order-mark"),
    "no frames named": ({"predictions.json": b"{}"}, "rejected", "missing-frame"),
    "extra key": (replace_in_predictions(b"{", b'{"meta": [], '), "rejected", "extra-frame"),
    "unpadded id": (replace_in_predictions(b'"001100"', b'"1100"'), "rejected", "frame-spelling"),
    "six numbers": (with_first_box(box=[0, 0, 0, 1, 1, 1]), "rejected", "malformed"),
    "no score": (with_first_box(score=...), "rejected", "malformed"),
    "text score": (with_first_box(score="0.5"), "rejected", "malformed"),
    "huge integer": (with_first_box(score=10**400), "rejected", "malformed"),
    "NaN": (with_first_box(box=[float("nan"), 0, 0, 1, 1, 1, 0]), "misread", "not-finite"),
    "infinite score": (with_first_box(score=float("inf")), "misread", "not-finite"),
    "zero size": (with_first_box(box=[0, 0, 0, 1, 0, 1, 0]), "misread", "non-positive-size"),
    "score over 1": (with_first_box(score=1.01), "misread", "score-range"),
    "negative score": (with_first_box(score=-0.01), "misread", "score-range"),
    "no class": (with_first_box(**{"class": ...}), "misread", "missing-class"),
    "unknown class": (with_first_box(**{"class": "Tram"}), "misread", "unknown-class"),
    "frame twice": (replace_in_predictions(b"{", b'{"001100": [], '), "misread", "duplicate-key"),
    "score twice": (replace_in_predictions(b'"score"', b'"score": 0.1, "score"'), "misread", "duplicate-key"),
    "missing frame": ({FRAME: None}, "rejected", "missing-file"),
    "extra frame": ({"synthetic/0004.bin": POINTS.tobytes()}, "rejected", "extra-file"),
    "too large": ({FRAME: toy.make_cloud(3, 125_001).tobytes()}, "rejected", "frame-size"),
    "far too large": ({FRAME: bytes(24_000_000)}, "rejected", "frame-size"),
    "truncated point": ({FRAME: POINTS.tobytes()[:-4]}, "rejected", "frame-layout"),
    "N x 4 that divides by 3": ({FRAME: add_intensity(POINTS)}, "misread", "frame-width"),
    "N x 3 truncated to N x 4": ({FRAME: POINTS.tobytes()[:-16]}, "misread", "frame-width"),
    "float64": ({FRAME: POINTS.astype("<f8").tobytes()}, "misread", "float64-frame"),
    "big-endian": ({FRAME: POINTS.astype(">f4").tobytes()}, "misread", "not-coordinates"),
    "NaN point": ({FRAME: np.insert(POINTS, 5, np.nan, axis=0).tobytes()}, "misread", "not-finite"),
    "all out of range": (toy.make_zip_members(frames=[POINTS + 500] * 3), "rejected", "out-of-range"),
    "no declaration": ({"declaration.txt": None}, "rejected", "declaration"),
    "another declaration": ({"declaration.txt": b"I agree."}, "rejected", "declaration"),
    "a short PDF": (
        {"declaration.txt": None, "declaration.pdf": b"%PDF" + bytes(96)},
        "rejected",
        "declaration",
    ),
}
VALID_VARIANTS = {
    "unmodified": {},
    "class in capitals": with_first_box(**{"class": "CAR"}),
    "extra box key": with_first_box(note='a "quoted" one'),
    "scores of 0 and 1": with_first_box(score=1),
    "a frame at the cap": {FRAME: toy.make_cloud(3, 125_000).tobytes()},
    "empty frame": {FRAME: b""},
    "N x 4 that does not divide by 3": {FRAME: add_intensity(POINTS[1:])},
    "a PDF": {"declaration.txt": None, "declaration.pdf": b"%PDF" + bytes(97)},
    "a declaration in capitals": {"declaration.txt": toy.DECLARATION.upper().encode()},
    "system files": {"__MACOSX/synthetic/._0001.bin": b"x", "synthetic/.DS_Store": b"x"},
}


def read_modified_archive(tmp_path, track, changes):
    contents = {name: data for name, data in (toy.make_zip_members() | changes).items() if data is not None}
    return read_archive(toy.write_zip(tmp_path / "entry.zip", contents), track)


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_reported_as_the_only_problem(tmp_path, track, fault):
    changes, effect, code = FAULTS[fault]
    assert [
        (problem.effect, problem.code) for problem in read_modified_archive(tmp_path, track, changes).problems
    ] == [(effect, code)]


@pytest.mark.parametrize("variant", VALID_VARIANTS)
def test_valid_archive_has_no_problems(tmp_path, track, variant):
    archive = read_modified_archive(tmp_path, track, VALID_VARIANTS[variant])
    assert archive.problems == []
    assert sum(map(len, archive.classes.values())) == sum(map(len, toy.make_predictions().values()))


def test_all_problems_are_reported_together(tmp_path, track):
    changes = with_first_box(box=[0, 0, 0, -1, 1, 1, 0], score=2, **{"class": "Tram"})
    archive = read_modified_archive(
        tmp_path,
        track,
        changes | {FRAME: add_intensity(POINTS), "synthetic/0003.bin": None, "declaration.txt": None},
    )
    codes = [
        "non-positive-size",
        "score-range",
        "unknown-class",
        "missing-file",
        "frame-width",
        "declaration",
    ]
    assert [problem.code for problem in archive.problems] == codes
    assert "001100" in archive.problems[0].message


def test_parent_directory_is_reported_and_its_members_are_read(tmp_path, track):
    nested = {f"entry/{name}": data for name, data in toy.make_zip_members().items()}
    archive = read_archive(toy.write_zip(tmp_path / "nested.zip", nested), track)
    assert [problem.code for problem in archive.problems] == ["parent-folder"]
    assert archive.compute_identities(track) == read_modified_archive(tmp_path, track, {}).compute_identities(
        track
    )


def test_duplicate_member_is_reported(tmp_path, track):
    path = toy.write_zip(tmp_path / "twice.zip", toy.make_zip_members())
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr(FRAME, POINTS.tobytes())
    assert [problem.code for problem in read_archive(path, track).problems] == ["duplicate-member"]


@pytest.mark.parametrize("corrupt", [lambda data: data[:-40], lambda data: data[:300] + b"??" + data[302:]])
def test_corrupt_zip_is_reported_as_unreadable(tmp_path, track, corrupt):
    path = toy.write_zip(tmp_path / "entry.zip", toy.make_zip_members())
    path.write_bytes(corrupt(path.read_bytes()))
    assert [problem.code for problem in read_archive(path, track).problems] == ["unreadable"]


@given(
    st.lists(
        st.tuples(st.integers(0, 3), *[st.floats(allow_nan=False, allow_infinity=False)] * 8), max_size=12
    )
)
def test_predictions_round_trip_exactly(track, rows):
    table = np.array(rows, float).reshape(-1, 9)
    boxes = Boxes.from_arrays(table[:, 0].astype(int), table[:, 1:8], table[:, 8])
    data = encode_predictions(toy.TEST_IDS, {"Van": boxes})
    decoded = parse_predictions(data, "file").split_by_class(track, range(4))["Van"]
    assert compute_class_identity("Van", toy.TEST_IDS, decoded) == compute_class_identity(
        "Van", toy.TEST_IDS, boxes
    )
    assert toy.get_class_scores(json.loads(data), "Van") == boxes.score.tolist()


def test_measured_as_ignores_only_order_preserving_score_changes():
    boxes = Boxes.from_arrays(np.array([0, 0, 1]), np.arange(21.0).reshape(3, 7), np.array([0.9, 0.4, 0.4]))

    def compute_identity(variant, name="Car"):
        return compute_class_identity(name, toy.TEST_IDS, variant)

    rescaled = compute_identity(boxes.replace_columns(score=boxes.score / 3))
    assert rescaled.id != compute_identity(boxes).id
    assert rescaled.measured_as == compute_identity(boxes).measured_as
    others = [
        compute_identity(boxes, "Van"),
        compute_identity(boxes.replace_columns(score=np.array([0.9, 0.4, 0.3]))),
        compute_identity(boxes.replace_columns(score=np.array([0.3, 0.4, 0.4]))),
        compute_identity(boxes.replace_columns(box=np.nextafter(boxes.box, 99))),
        compute_identity(boxes.replace_columns(frame=np.array([0, 1, 1]))),
        compute_identity(boxes.select_rows(np.array([1, 0, 2]))),
    ]
    assert compute_identity(boxes).measured_as not in [other.measured_as for other in others]


@pytest.mark.parametrize("method", [zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2])
def test_corrupt_lzma_or_bzip2_member_is_reported_as_unreadable(tmp_path, track, method):
    with zipfile.ZipFile(path := tmp_path / "entry.zip", "w", method) as archive:
        for name, data in toy.make_zip_members().items():
            archive.writestr(name, data)
    assert read_archive(path, track).problems == []
    path.write_bytes(path.read_bytes()[:60] + bytes(40) + path.read_bytes()[100:])
    assert [problem.code for problem in read_archive(path, track).problems] == ["unreadable"]
