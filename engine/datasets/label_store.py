"""A dataset's labels as one Parquet object, with one row group for each batch of frames."""

import hashlib
import threading
from collections import Counter
from functools import lru_cache
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from engine.structures.labels import Labels
from guards.boxes import BOX_COLUMNS
from ledger.store import Store

_FRAMES_PER_GROUP = 64
_SCHEMA = pa.schema(
    [("frame_id", pa.string()), ("class", pa.string()), ("actor", pa.int64())]
    + [(name, pa.float64()) for name in BOX_COLUMNS]
)


class LabelFields(TypedDict, total=False):
    """The fields of `DatasetDetails` that describe the labels."""

    labels: str
    label_digest: str
    classes: dict[str, int]
    unlabelled: list[str]


class LabelWriter:
    """Writer that receives every frame of a source in order, with None for an unlabelled frame."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._unlabelled: list[str] = []
        self._frame_count = 0
        self._hash = hashlib.sha256()  # of the values, since Parquet's bytes depend on the writer's version
        self._pending: list[tuple[str, Labels]] = []
        self._sink = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(
            self._sink, _SCHEMA, use_dictionary=["frame_id", "class"], compression="zstd"
        )

    def add_frame(self, frame: str, labels: Labels | None) -> None:
        self._frame_count += 1
        if labels is None:
            self._unlabelled.append(frame)
        self._pending.append((frame, labels or Labels.from_arrays()))
        if len(self._pending) == _FRAMES_PER_GROUP:
            self._write_row_group()

    def store_table(self, store: Store) -> LabelFields:
        """Store the table and return its fields, or return no fields if every frame is unlabelled."""
        self._write_row_group()
        self._writer.close()
        if len(self._unlabelled) == self._frame_count:
            return {}
        name = store.put_object(memoryview(self._sink.getvalue()), ".parquet")
        return {
            "labels": name,
            "label_digest": self._hash.hexdigest(),
            "classes": dict(self.counts.most_common()),
            "unlabelled": self._unlabelled,
        }

    def _write_row_group(self) -> None:
        labels = Labels.concatenate_labels([frame_labels for _, frame_labels in self._pending])
        frames = [frame for frame, frame_labels in self._pending for _ in range(len(frame_labels))]
        names = labels.name.tolist()
        columns = [frames, names, labels.actor, *np.ascontiguousarray(labels.box.T)]
        self._writer.write_table(pa.table(columns, schema=_SCHEMA), row_group_size=max(len(labels), 1))
        self._hash.update(repr((frames, names)).encode() + labels.actor.tobytes() + labels.box.tobytes())
        self.counts.update(names)
        self._pending.clear()


class LabelReader:
    def __init__(self, store: Store, object_name: str) -> None:
        self._path = store.get_verified_path(object_name)
        self._metadata = pq.read_metadata(self._path)
        self._lock = threading.Lock()
        self._get_group = lru_cache(maxsize=4)(self._read_group)

    def read_labels(self, frame: str, frame_index: int) -> Labels:
        """Return the labels of `frame`, whose index in its source is `frame_index`."""
        with self._lock:
            frames, labels = self._get_group(frame_index // _FRAMES_PER_GROUP)
        return labels.select_rows(frames == frame)

    def _read_group(self, group_index: int) -> tuple[Any, Labels]:
        with pq.ParquetFile(self._path, metadata=self._metadata) as file:
            table = file.read_row_group(group_index, use_threads=False)
        box = np.column_stack([table[name].to_numpy() for name in BOX_COLUMNS])
        labels = Labels.from_arrays(box, table["class"].to_pylist(), table["actor"].to_numpy())
        return np.array(table["frame_id"].to_pylist(), np.str_), labels
