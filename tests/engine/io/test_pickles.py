import pickle
import pickletools
from collections import OrderedDict

import numpy as np
import pytest

from engine.datasets.openpcdet_files import write_pickle
from engine.io.pickles import read_pickle
from guards.errors import InputError

ARRAYS = {
    "boxes": np.arange(14, dtype=np.float32).reshape(2, 7),
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "strided": np.arange(12).reshape(3, 4)[:, ::2],
    "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    "big-endian": np.array([1, 2], ">i4"),
    "names": np.array(["Car", "Fußgänger"]),
    "no names": np.array([], str),
    "no boxes": np.zeros((0, 7)),
    "mask": np.array([True, False]),
    "no axes": np.array(2.5),
}
NON_ARRAY_VALUES = {
    "scalars": [np.float32(0.5), np.int64(3), np.str_("000012"), np.str_(""), np.bool_(True)],
    "plain": (None, 1, 2.5, 1j, "text", b"\xff", b"", bytearray(b"a"), {1}, frozenset({2})),
    "dtype": np.dtype("<f4"),
}


def write_pickle_bytes(tmp_path, data):
    (path := tmp_path / "infos.pkl").write_bytes(data)
    return path


def as_numpy_1(data):
    """Rewrite module names as NumPy 1 pickles them. FRAME opcodes are removed because they hold lengths."""
    starts = [(op.name, start) for op, _, start in pickletools.genops(data)]
    ends = [start for _, start in starts[1:]] + [len(data)]
    data = b"".join(data[start:end] for (op, start), end in zip(starts, ends, strict=True) if op != "FRAME")
    for name in (b"numpy._core.multiarray", b"numpy._core.numeric"):
        data = data.replace(bytes([len(name)]) + name, bytes([len(name) - 1]) + name)
    return data.replace(b"numpy._core", b"numpy.core")


def assert_arrays_equal(actual):
    for key, array in ARRAYS.items():
        assert type(actual[key]) is np.ndarray
        assert actual[key].flags.writeable
        np.testing.assert_array_equal(actual[key], array, strict=True)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("convert", [bytes, as_numpy_1])
def test_numpy_pickles_are_read_at_all_protocols(tmp_path, protocol, convert):
    ragged = np.array([np.arange(2), None, "token"], object)
    data = convert(pickle.dumps([OrderedDict(ARRAYS), NON_ARRAY_VALUES, ragged], protocol))
    arrays, others, objects = read_pickle(write_pickle_bytes(tmp_path, data))
    assert_arrays_equal(arrays)
    assert others == NON_ARRAY_VALUES
    assert list(map(type, others["scalars"])) == list(map(type, NON_ARRAY_VALUES["scalars"]))
    assert (objects[0].tolist(), *objects[1:]) == ([0, 1], None, "token")


def test_dataset_export_pickle_is_read(tmp_path):
    write_pickle(tmp_path / "infos.pkl", ARRAYS)
    assert_arrays_equal(read_pickle(tmp_path / "infos.pkl"))


class PickledCall:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_forbidden_global_is_reported_and_not_called(tmp_path):
    path = write_pickle_bytes(tmp_path, pickle.dumps([PickledCall(open, str(tmp_path / "made"), "w")]))
    with pytest.raises(InputError, match=r"infos\.pkl refers to _?io\.open.*load it yourself"):
        read_pickle(path)
    assert not (tmp_path / "made").exists()


def test_record_array_is_rejected(tmp_path):
    with pytest.raises(InputError, match="the NumPy type"):
        read_pickle(write_pickle_bytes(tmp_path, pickle.dumps(np.zeros(2, [("x", "f4")]))))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b'{"000001": []}',
        pickle.dumps(ARRAYS)[:-40],
        pickle.dumps(PickledCall(np.ndarray, (9,), "<f4", b"abcd")),
    ],
    ids=["empty", "json", "truncated", "short array"],
)
def test_corrupt_pickle_is_rejected(tmp_path, data):
    with pytest.raises(InputError, match=r"infos\.pkl is truncated, damaged or not a pickle"):
        read_pickle(write_pickle_bytes(tmp_path, data))


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*none\.pkl.*Check the path"):
        read_pickle(tmp_path / "none.pkl")
