"""An in-memory least-recently-used cache."""

from collections.abc import Callable, Hashable


class LruCache[T]:
    """An LRU cache with explicit keys, because `functools.lru_cache` cannot hash array arguments."""

    def __init__(self, max_size: int = 32) -> None:
        self._entries: dict[Hashable, T] = {}
        self._max_size = max_size

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        self._entries[key] = value = self._entries.pop(key) if key in self._entries else compute()
        if len(self._entries) > self._max_size:
            del self._entries[next(iter(self._entries))]
        return value
