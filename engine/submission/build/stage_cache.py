"""Caches for stage results and for the objects that stages share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, cast

import msgspec

from engine.utils.lru_cache import LruCache
from engine.workspace.cache import Arrays, open_workspace_cache
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes

_MAX_IN_MEMORY_RESULTS = 64


class StageCache:
    """Thread-safe access to the workspace's disk cache, with counts of hits and misses."""

    def __init__(self, workspace: Workspace) -> None:
        self.computed_count = self.reused_count = 0
        self._workspace = workspace
        self._objects: dict[Hashable, object] = {}
        self._counter_lock, self._memory_lock = threading.Lock(), threading.RLock()

    def get_arrays(
        self, key: Any, compute: Callable[[], Arrays], is_usable: Callable[[Arrays], bool] = bool
    ) -> Arrays:
        disk_cache = open_workspace_cache(self._workspace)  # one per call, since its counters have no lock
        arrays = disk_cache.get_or_compute_arrays(key, compute, is_usable)
        with self._counter_lock:
            self.computed_count += disk_cache.miss_count
            self.reused_count += disk_cache.hit_count
        return arrays

    def get_boxes(self, key: Any, compute: Callable[[], Boxes]) -> Boxes:
        return Boxes(**self.get_arrays(key, lambda: vars(compute())))

    def get_object[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the in-memory object for `key`. `create` runs on the first call only."""
        with self._memory_lock:
            if key not in self._objects:
                self._objects[key] = create()
            return cast(T, self._objects[key])


class InMemoryStageCache(StageCache):
    """A cache that keeps box results in memory, since a sweep's results would fill the disk."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._boxes = LruCache[Boxes](_MAX_IN_MEMORY_RESULTS)

    def get_boxes(self, key: Any, compute: Callable[[], Boxes]) -> Boxes:
        with self._memory_lock:
            return self._boxes.get_or_compute(msgspec.json.encode(key), compute)
