"""Parquet encoding of boxes and frames, which SQL can query."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from guards.boxes import BOX_COLUMNS, NATIVE, Boxes
from guards.track import Track


def encode_boxes(boxes: Boxes, class_name: str, track: Track) -> memoryview:
    columns = {
        "frame_id": _encode_labels(boxes.frame, track.test_ids),
        "class": _encode_labels(np.zeros(len(boxes), np.int64), [class_name]),
        **dict(zip(BOX_COLUMNS, np.ascontiguousarray(boxes.box.T), strict=True)),
        "score": boxes.score,
        "derived_from": _encode_labels(boxes.donor, track.classes),
        "appended": boxes.appended,
    }
    return _encode_table(
        pa.table(columns), use_dictionary=["frame_id", "class", "derived_from"], compression="zstd"
    )


def decode_boxes(data: bytes, track: Track) -> Boxes:
    table = _decode_table(data)
    boxes = Boxes.from_arrays(
        _decode_labels(table["frame_id"], track.test_ids),
        np.column_stack([table[name].to_numpy() for name in BOX_COLUMNS]),
        table["score"].to_numpy(),
    )
    return boxes.replace_columns(
        donor=_decode_labels(table["derived_from"], track.classes).astype(np.int16),
        appended=table["appended"].to_numpy(),
    )


def encode_frames(frames: Sequence[NDArray[np.float32]]) -> memoryview:
    columns = {"frame": np.repeat(np.arange(1, len(frames) + 1, dtype=np.int32), [*map(len, frames)])}
    for axis, name in enumerate("xyz"):
        columns[name] = np.concatenate([points[:, axis] for points in frames])
    # Coordinates barely compress, and reading them back is part of every build.
    return _encode_table(
        pa.table(columns), use_dictionary=["frame"], compression="none", write_statistics=False
    )


def decode_frames(data: bytes, track: Track) -> list[NDArray[np.float32]]:
    table = _decode_table(data)
    points = np.column_stack([table[name].to_numpy() for name in "xyz"])
    return np.split(points, np.searchsorted(table["frame"].to_numpy(), np.arange(2, track.frame_count + 1)))


def _encode_labels(label_indices: NDArray[np.integer], names: Sequence[str]) -> Any:
    indices = pa.array(label_indices.astype(np.int32), mask=label_indices == NATIVE)
    return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()))


def _decode_labels(column: Any, names: Sequence[str]) -> NDArray[np.int64]:
    labels = column.combine_chunks()
    lookup = np.array([*map(names.index, labels.dictionary.to_pylist()), NATIVE], np.int64)
    indices: NDArray[np.float64] = labels.indices.to_numpy(zero_copy_only=False)  # NaN where null
    return lookup[np.nan_to_num(indices, nan=-1).astype(np.int64)]


def _encode_table(table: Any, **options: Any) -> memoryview:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return memoryview(sink.getvalue())


def _decode_table(data: bytes) -> Any:
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
