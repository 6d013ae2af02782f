"""Tests of `validate`, `import submission` and `record` against an independent model of the server."""

import json
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import api
from guards.archive import read_archive
from tests.oracles.archive import read_upload
from tests.support import toy
from tests.support.workspace import make_scores

FRAMES = [points.tobytes() for points in toy.make_synthetic_frames()]
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        ".ljust(4096, b"\0")
FIRST_FRAME = "synthetic/0001.bin"


def make_members(changes=()):
    return {name: data for name, data in (toy.make_zip_members() | dict(changes)).items() if data is not None}


def rename_frames(*names):
    frames = {f"synthetic/{name}": data for name, data in zip(names, FRAMES, strict=True)}
    return toy.make_zip_members(frames=[]) | frames


def add_prefix(prefix):
    return {prefix + name: data for name, data in toy.make_zip_members().items()}


def add_intensity(point_count):
    return (
        np.column_stack([toy.make_cloud(3, point_count), np.linspace(0, 1, point_count)])
        .astype("<f4")
        .tobytes()
    )


def edit_first_box(**changes):
    document = toy.make_predictions()
    entry = document["001100"][0] | changes
    document["001100"][0] = {key: value for key, value in entry.items() if value is not None}
    return make_members({"predictions.json": json.dumps(document).encode()})


VALID = {
    "numbered from zero": rename_frames("000000.bin", "000001.bin", "000002.bin"),
    "lexicographic order": rename_frames("9.bin", "10.bin", "B.bin"),
    "unusual names": rename_frames("é.bin", ".hidden.bin", "a b[1].bin"),
    "empty first frame": make_members({FIRST_FRAME: b""}),
    "empty last frame": make_members({"synthetic/0003.bin": b""}),
    "extra subdirectory": make_members({"synthetic/old/": b"", "synthetic/old/0001.bin": FRAMES[0]}),
    "other suffixes": make_members({"synthetic/0004.BIN": FRAMES[0], "synthetic/notes.txt": b"x"}),
    "macOS metadata directory": make_members({"__MACOSX/synthetic/._0001.bin": APPLE_DOUBLE}),
    "dot prefix": add_prefix("./") | {"./": b""},
    "doubled slash": rename_frames("/0001.bin", "./0002.bin", "0003.bin"),
    "backslash in unused member": make_members({"docs\\notes.txt": b"x"}),
    "N x 4 read as N x 4": make_members({FIRST_FRAME: add_intensity(1199)}),
    "PDF beside a wrong text": make_members({"declaration.txt": b"", "declaration.pdf": b"%PDF" + bytes(97)}),
    "text beside a wrong PDF": make_members({"declaration.pdf": b"%PDF"}),
    "class in upper case": edit_first_box(**{"class": "VAN"}),
}
MISREAD = {
    "absolute paths": add_prefix("/"),
    "parent paths": add_prefix("../"),
    "two spellings of a path": make_members({"./" + FIRST_FRAME: FRAMES[2]}),
    "metadata file as a frame": make_members({FIRST_FRAME: None, "synthetic/._0002.bin": APPLE_DOUBLE}),
    "N x 4 read as N x 3": make_members({FIRST_FRAME: add_intensity(1200)}),
    "missing class": edit_first_box(**{"class": None}),
    "unknown class": edit_first_box(**{"class": "Tram"}),
    "score over 1": edit_first_box(score=3),
    "zero size": edit_first_box(box=[0, 0, 0, 0, 1, 1, 0]),
}
REJECTED = {
    "metadata file beside the frames": make_members({"synthetic/._0001.bin": APPLE_DOUBLE}),
    "extra frame": make_members({"synthetic/spare.bin": FRAMES[0]}),
    "suffix in upper case": rename_frames("0001.BIN", "0002.bin", "0003.bin"),
    "frame in a subdirectory": rename_frames("a/0001.bin", "0002.bin", "0003.bin"),
    "directory named like a frame": make_members({"synthetic/old.bin/notes.txt": b"x"}),
    "file named like a directory": make_members({"synthetic": b"x"}),
    "name too long to extract": make_members({"a" * 256: b"x"}),
    "backslashes": {name.replace("/", "\\"): data for name, data in toy.make_zip_members().items()},
    "parent directory": add_prefix("entry/"),
    "only empty frames": make_members({f"synthetic/000{number}.bin": b"" for number in (1, 2, 3)}),
    "predictions in upper case": make_members({"predictions.json": None, "Predictions.json": b"{}"}),
}


def run_server(path):
    return read_upload(path, toy.TEST_IDS, toy.CLASSES, toy.FRAME_COUNT)


def assert_agrees_with_server(path, track):
    archive, expected = read_archive(path, track), run_server(path)
    assert any(problem.effect == "rejected" for problem in archive.problems) == (expected is None)
    if expected is not None:
        rows_by_class = {
            name: [
                (toy.TEST_IDS[frame], box, score)
                for frame, box, score in zip(boxes.frame, boxes.box.tolist(), boxes.score, strict=True)
            ]
            for name, boxes in archive.classes.items()
        }
        assert (rows_by_class, [points.tobytes() for points in archive.frames]) == expected
    return archive


@pytest.mark.parametrize("case", VALID | MISREAD | REJECTED)
def test_archive_is_read_as_the_server_reads_it(tmp_path, track, case):
    path = toy.write_zip(tmp_path / "entry.zip", (VALID | MISREAD | REJECTED)[case])
    archive = assert_agrees_with_server(path, track)
    assert (run_server(path) is None) == (case in REJECTED)
    assert (not archive.problems) == (case in VALID)


MEMBER_NAMES = st.builds(
    "{}{}{}".format,
    st.sampled_from(
        ["synthetic/"] * 6 + ["./synthetic//", "synthetic/a/", "Synthetic/", "../synthetic/", ""]
    ),
    st.sampled_from(["0001", "2", "10", "._0001", "", "a", "É", "a\\b"]),
    st.sampled_from([".bin"] * 6 + [".BIN", ".bin/", ".bin.old"]),
)


@settings(max_examples=150)
@given(st.lists(MEMBER_NAMES, min_size=3, max_size=5, unique=True))
def test_any_member_names_agree_with_the_server(tmp_path_factory, track, names):
    frames = {name: toy.make_cloud(index, 50).tobytes() for index, name in enumerate(names)}
    path = toy.write_zip(
        tmp_path_factory.getbasetemp() / "names.zip", toy.make_zip_members(frames=[]) | frames
    )
    assert_agrees_with_server(path, track)


def write_zstandard_member(path, name, data):
    """Append a valid Zstandard member of one raw block, without needing Python 3.14."""
    frame = b"\x28\xb5\x2f\xfd\xa0" + struct.pack("<I", len(data)) + struct.pack("<I", len(data) << 3 | 1)[:3]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, frame + data)
        entry = archive.getinfo(name)
        entry.compress_type, entry.file_size, entry.CRC = 93, len(data), zipfile.crc32(data)


@pytest.mark.parametrize("name", ["predictions.json", FIRST_FRAME, "declaration.txt", "README"])
def test_zstandard_member_is_rejected_on_every_python(template_workspace, tmp_path, name):
    path = toy.write_zip(tmp_path / "entry.zip", make_members({name: None}))
    write_zstandard_member(path, name, toy.make_zip_members().get(name, b"notes"))
    (problem,) = api.validate(path, workspace=template_workspace.ws).problems
    assert (problem.effect, problem.file) == ("rejected", name)
    assert "compressed with Zstandard" in problem.message


@pytest.mark.parametrize(("field", "value"), [("CRC", 1), ("flag_bits", 1), ("compress_type", 9)])
def test_unused_member_that_cannot_be_extracted_is_rejected(tmp_path, track, field, value):
    with zipfile.ZipFile(
        path := toy.write_zip(tmp_path / "entry.zip", toy.make_zip_members()), "a"
    ) as archive:
        archive.writestr("README", b"notes")
        setattr(archive.getinfo("README"), field, value)
    assert [problem.file for problem in assert_agrees_with_server(path, track).problems] == ["README"]


@pytest.mark.parametrize("case", VALID | MISREAD)
def test_scored_zip_is_imported_and_recorded(workspace_fixture, case):
    path = toy.write_zip(workspace_fixture.directory / "entry.zip", (VALID | MISREAD)[case])
    assert workspace_fixture.record_scores(path, make_scores()).accepted
    assert api.import_submission(workspace_fixture.ws, path, "copy").new
    assert api.predict(workspace_fixture.ws, "copy").exact


@pytest.mark.parametrize(
    "case", ["numbered from zero", "lexicographic order", "empty first frame", "empty last frame",
             "extra subdirectory", "N x 4 read as N x 4", "absolute paths", "unknown class"]
)  # fmt: skip
def test_imported_parts_are_carried_with_the_same_score(workspace_fixture, case):
    path = toy.write_zip(workspace_fixture.directory / "entry.zip", (VALID | MISREAD)[case])
    api.import_submission(workspace_fixture.ws, path, "v1")
    workspace_fixture.record_scores("v1", make_scores())
    builds = [
        workspace_fixture.build_recipe('base = "v1"', exact=True),
        workspace_fixture.build_recipe("[other_classes]\nbest = true\n[frames]\nbest = true", exact=True),
        api.build(workspace_fixture.ws, "final", exact=True, device="cpu"),
    ]
    for result in builds:
        assert run_server(result.zip) == run_server(path)
        assert api.validate(result.zip, workspace=workspace_fixture.ws).valid


def test_empty_frame_is_noted(workspace_fixture):
    path = toy.write_zip(workspace_fixture.directory / "entry.zip", VALID["empty first frame"])
    result = api.validate(path, workspace=workspace_fixture.ws)
    assert result.valid
    assert "no points: 0001.bin" in result.notes[0]


def test_metadata_files_do_not_prevent_import_and_repair(workspace_fixture):
    members = REJECTED["metadata file beside the frames"]
    path = toy.write_zip(workspace_fixture.directory / "entry.zip", members)
    assert "also holds ._0001.bin" in api.import_submission(workspace_fixture.ws, path, "v1").notes[0]
    assert run_server(workspace_fixture.build_recipe('base = "v1"').zip)[1] == FRAMES
    with zipfile.ZipFile(path) as archive:
        archive.extractall(workspace_fixture.directory / "extracted")
    assert (
        api.import_submission(workspace_fixture.ws, workspace_fixture.directory / "extracted", "v2").notes
        == []
    )


def test_real_points_are_detected_under_any_frame_name(template_workspace, tmp_path):
    members = make_members({FIRST_FRAME: None, "synthetic/.a.bin": toy.make_kit_cloud("001000").tobytes()})
    result = api.validate(toy.write_zip(tmp_path / "entry.zip", members), workspace=template_workspace.ws)
    assert [(problem.code, problem.file) for problem in result.problems] == [
        ("real-points", "synthetic/.a.bin")
    ]
