"""Thread-safe memoisation of meshes and locations, which are expensive to build."""

import threading
from collections.abc import Callable
from functools import lru_cache


def cache_with_lock[*Keys, Value](
    build: Callable[[*Keys], Value], max_size: int | None = None
) -> Callable[[*Keys], Value]:
    """Memoise `build` in an LRU cache. Unlike with `lru_cache` alone, threads never build a value twice."""
    lock, build_cached = threading.Lock(), lru_cache(max_size)(build)

    def get_value(*keys: *Keys) -> Value:
        with lock:
            return build_cached(*keys)

    return get_value
