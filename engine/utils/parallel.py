"""Thread-parallel mapping with bounded memory, and progress reporting."""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from guards.errors import InputError

_MAX_THREADS = 8  # the GIL prevents further speed-up
_LOG_INTERVAL_S = 5.0
_log = logging.getLogger(__name__)


def map_parallel[T, R](
    function: Callable[[T], R], items: Sequence[T], description: str | None, jobs: int | None = None
) -> Generator[R, None, None]:
    """Yield `function(item)` for every item, in input order, using `jobs` threads.

    `description` labels the progress report; None disables it. Threads suffice because hashing, NumPy and
    Embree release the GIL.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be 1 or more, got {jobs}. Omit it to use every core.")
    jobs = jobs or min(os.cpu_count() or 1, _MAX_THREADS)
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from with_progress(_map_with_prefetch(pool, function, items, 2 * jobs), len(items), description)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def run_in_background[R](function: Callable[[], R]) -> Iterator[Callable[[], R]]:
    """Run `function` on another thread during the block. Yield a callable that waits for its result."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(function).result


def _map_with_prefetch[T, R](
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], max_pending: int
) -> Iterator[R]:
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) >= max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def with_progress[T](items: Iterable[T], total: int, description: str | None) -> Iterator[T]:
    """Yield `items`, with a progress bar on a terminal and periodic log lines otherwise.

    Report nothing if `description` is None.
    """
    if description is None:
        yield from items
        return
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, description, total, console=Console(stderr=True), transient=True)
        return
    last_log_time = time.monotonic()
    for done_count, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_log_time > _LOG_INTERVAL_S:
            _log.info("%s: %d of %d", description, done_count, total)
            last_log_time = time.monotonic()
