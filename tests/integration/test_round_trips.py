"""Property tests of the file formats: written data round-trips, and corrupt input raises `InputError`."""

import gc
import io
import json
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine import api
from engine.datasets.label_text import format_labels, parse_labels
from engine.io.clouds import decode_cloud
from engine.stages import STAGES
from engine.structures.labels import Labels
from guards.archive import read_archive
from guards.boxes import Boxes
from guards.identity import compute_class_identity
from guards.predictions import encode_predictions, parse_predictions
from ledger.reported_scores import read_scores
from ledger.tables import decode_boxes, encode_boxes
from recipes.loader import load_recipe, load_step
from recipes.schema import PartRecipe
from recipes.writer import format_recipe
from tests.engine.datasets.samples import encode_lumpi_ply
from tests.engine.io.test_pcd import ENCODINGS, encode_pcd
from tests.support import toy
from tests.support.workspace import MULTI_STAGE_RECIPE, make_scores

number = st.floats(-1e6, 1e6)
box = st.tuples(number, number, number, *[st.floats(1e-3, 50)] * 3, number)
rows = st.lists(st.tuples(st.integers(0, 3), box, st.floats(0, 1)), max_size=12)
text = st.text(min_size=1, max_size=20)


@given(rows, rows)
def test_boxes_round_trip_exactly_through_json_and_parquet(track, cars, vans):
    classes = {
        name: Boxes.from_arrays(
            np.array([r[0] for r in entries], int),
            np.reshape([r[1] for r in entries], (-1, 7)),
            np.array([r[2] for r in entries]),
        )
        for name, entries in (("Car", cars), ("Van", vans))
    }
    data = encode_predictions(track.test_ids, classes)
    assert sum(map(len, json.loads(data).values())) == len(cars) + len(vans)
    for encoded in (data, b"\xef\xbb\xbf" + data):  # a byte order mark selects the fallback parser
        parsed = parse_predictions(encoded, "file").split_by_class(track, range(4))
        for name, boxes in classes.items():
            stored = decode_boxes(bytes(encode_boxes(boxes, name, track)), track)
            assert (
                len(
                    {
                        compute_class_identity(name, track.test_ids, variant)
                        for variant in (boxes, parsed[name], stored)
                    }
                )
                == 1
            )


@given(
    st.lists(st.tuples(box, st.sampled_from(["Car", "person", "Ünknown"]), st.integers(0, 10**9)), max_size=8)
)
def test_labels_round_trip_exactly_through_text(entries):
    labels = Labels.from_arrays(*zip(*entries, strict=True))
    parsed = parse_labels(format_labels(labels, actors=True).encode(), "file")
    assert all(np.array_equal(getattr(parsed, key), getattr(labels, key)) for key in ("box", "name", "actor"))


@given(text, text, st.floats(0.01, 100), st.booleans())
@example("0", "\x85", 1.0, False)
@example("0", "a\u2028b", 1.0, False)
def test_recipe_round_trips_through_toml(track, heading, source, length, flag):
    steps = [{"op": "resize", "length": length, "again": flag}, {"op": "append", "donor": source}]
    part = PartRecipe(
        "", source, tuple(load_step(step, "", track, STAGES) for step in steps), stand_in_clouds=flag
    )
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "a.toml")).write_bytes(
            format_recipe([repr(heading)], {"Car": part}, STAGES, base=source).encode()
        )
        loaded = load_recipe(path, track, STAGES)
    loaded_part = loaded.parts["Car"]
    assert (loaded.base, loaded_part.source, loaded_part.steps) == (source, source, part.steps)
    assert loaded_part.steps[0].again == loaded_part.stand_in_clouds == flag


def _make_zip_bytes():
    with tempfile.TemporaryDirectory() as directory:
        return toy.write_zip(
            Path(directory, "a.zip"), toy.make_zip_members(frames=[toy.make_cloud(n, 20) for n in range(3)])
        ).read_bytes()


def _make_npy_bytes():
    np.save(file := io.BytesIO(), toy.make_cloud(0, 2))
    return file.getvalue()


_XYZ = b"element vertex 2\nproperty float x\nproperty float y\nproperty float z\n"
_TEXT_PLY = b"ply\nformat ascii 1.0\n" + _XYZ + b"end_header\n1 2 3\n4 5 6\n"
FILES = {
    "a.json": (
        json.dumps(dict([*toy.make_predictions(decimals=1).items()][:1])).encode(),
        lambda path, _: parse_predictions(path.read_bytes(), ""),
    ),
    "scores.json": (json.dumps(make_scores()).encode(), read_scores),
    "a.toml": (MULTI_STAGE_RECIPE.encode(), lambda path, track: load_recipe(path, track, STAGES)),
    "a.txt": (b"1 2 3 4 2 1.5 0.3 Car 7\n" * 3, lambda path, _: parse_labels(path.read_bytes(), "")),
    "a.bin": (toy.make_cloud(0, 30).tobytes(), lambda path, _: decode_cloud(path.read_bytes(), path.name)),
    "a.ply": (
        encode_lumpi_ply(toy.make_cloud(0, 5)),
        lambda path, _: decode_cloud(path.read_bytes(), path.name),
    ),
    "text.ply": (_TEXT_PLY, lambda path, _: decode_cloud(path.read_bytes(), path.name)),
    **{
        f"{encoding}.pcd": (encode_pcd(encoding), lambda path, _: decode_cloud(path.read_bytes(), path.name))
        for encoding in ENCODINGS
    },
    "a.npy": (_make_npy_bytes(), lambda path, _: decode_cloud(path.read_bytes(), path.name)),
    "a.zip": (_make_zip_bytes(), read_archive),
}


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=150)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=3))
def test_corrupt_file_is_parsed_or_raises_input_error(track, name, edits):
    data, read = FILES[name]
    for position, length, replacement in edits:
        start = round(position * len(data))
        data = data[:start] + replacement + data[start + length :]
    with tempfile.TemporaryDirectory() as directory, suppress(api.InputError):
        (path := Path(directory, name)).write_bytes(data)
        assert read(path, track) is not None


@pytest.mark.parametrize(
    "name", ["a.npy", "a.ply", "text.ply", *(f"{encoding}.pcd" for encoding in ENCODINGS)]
)
def test_cloud_reader_handles_truncation_and_bit_flips(name):
    data, rejected_count = FILES[name][0], 0
    for position in range(len(data)):
        flipped = (
            data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :] for bit in (0, 3, 6)
        )
        for corrupt in (data[:position], *flipped):
            try:
                decode_cloud(corrupt, name)
            except api.InputError:
                rejected_count += 1
    assert rejected_count > len(data)


def test_binary_ply_in_pcl_layout_is_decoded():
    header = b"ply\nformat binary_little_endian 1.0\ncomment Stra\xdfe, before end_header\n" + _XYZ
    header += b"element face 0\nelement camera 1\nproperty float view_px\nend_header\n"
    assert decode_cloud(header + np.arange(7, dtype="<f4").tobytes(), "a.ply").tolist() == [
        [0, 1, 2],
        [3, 4, 5],
    ]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (b"element face 0\ncomment none\n  property list uchar int vertex_indices\n", b"1 2 3\n4 5 6\n"),
        (b"property list uchar int views\n", b"1 2 3 1 7\n4 5 6 2 7 8\n"),
        (b"property list uchar float intensity\n", b"1 2 3 1 7\n4 5 6 2 7 8\n"),
        (b"property list uchar float intensity\n", b"1 2 3 2 7 8\n4 5 6 2 7 8\n"),
        (b"property list uchar float intensity\n", b"1 2 3 1 7\n4 5 6 1 8\n"),
    ],
)
def test_ascii_ply_list_properties_are_skipped(header, rows):
    data = b"ply\nformat ascii 1.0\n" + _XYZ + header + b"end_header\n" + rows
    assert decode_cloud(data, "a.ply").tolist() == [[1, 2, 3], [4, 5, 6]]


def test_binary_ply_list_properties_do_not_shift_points():
    def encode_ply_with_lists(*lengths):
        header = b"ply\nformat binary_little_endian 1.0\n" + _XYZ.replace(b"vertex 2", b"vertex 3")
        rows = (struct.pack(f"<3fB{n}i", i, 5, 6, n, *range(n)) for i, n in enumerate(lengths))
        return header + b"property list uchar int views\nend_header\n" + b"".join(rows)

    for lengths in (2, 2, 2), (2, 1, 3), (1, 2, 3), (0, 0, 9):
        assert decode_cloud(encode_ply_with_lists(*lengths), "a.ply").tolist() == [
            [i, 5, 6] for i in range(3)
        ]


def test_npy_decoding_is_thread_safe(request):
    def release_gil(*_):
        time.sleep(1e-5)

    def decode_at_depth(depth):
        return decode_at_depth(depth - 1) if depth else decode_cloud(FILES["a.npy"][0], "a.npy")

    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    request.addfinalizer(partial(gc.callbacks.remove, release_gil))
    gc.callbacks.append(release_gil)
    gc.set_threshold(5, 10**6, 10**6)
    with ThreadPoolExecutor(4) as pool:
        assert all(
            np.array_equal(points, toy.make_cloud(0, 2))
            for points in pool.map(decode_at_depth, [*range(7)] * 40)
        )
