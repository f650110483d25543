"""Does the next items' work in the background."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ahead(
    work: Callable[[T], R], items: Iterable[T], threads: int = 1, depth: int = 0
) -> Generator[Future[R], None, None]:
    """Yields a future for each item, in order. To bound the memory, only `depth` more are queued, or one per thread.

    JAX's settings belong to a thread, so `work` must not call JAX.
    """
    pool = ThreadPoolExecutor(threads)
    waiting = collections.deque[Future[R]]()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > max(depth, threads):
                yield waiting.popleft()
        yield from waiting
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # The garbage collector may run this in one of those threads.
