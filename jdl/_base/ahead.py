"""Gives work to other threads."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ahead(
    work: Callable[[T], R], items: Iterable[T], threads: int = 1, depth: int = 0
) -> Generator[Future[R], None, None]:
    """Yields a future for each item, in order. To bound the memory, only `depth` more are queued, or one per thread.

    If `items` raises, the last future holds that error, so the results before it are not lost. JAX's settings belong to
    a thread, so `work` must not call JAX.
    """
    pool = ThreadPoolExecutor(threads)
    waiting = collections.deque[Future[R]]()
    try:
        for future in _submitted(pool, work, items):
            waiting.append(future)
            if len(waiting) > max(depth, threads):
                yield waiting.popleft()
        yield from waiting
    finally:
        # The garbage collector may run this in one of those threads, or at exit, when `cancel_futures` fails.
        for future in waiting:
            future.cancel()
        pool.shutdown(wait=False)


def _submitted(pool: ThreadPoolExecutor, work: Callable[[T], R], items: Iterable[T]) -> Iterator[Future[R]]:
    try:
        for item in items:
            yield pool.submit(work, item)
    except Exception as error:
        failed = Future[R]()
        failed.set_exception(error)
        yield failed


def in_parts(work: Callable[[int, int], None], ends: Sequence[int]) -> None:
    """Calls work(first, end) for each pair of neighbours in `ends` at once, and returns when all are done."""
    own, *others = itertools.pairwise(ends)
    futures = [_kept_pool(os.getpid()).submit(work, *part) for part in others]
    work(*own)
    for future in futures:
        future.result()


@functools.cache
def _kept_pool(process: int) -> ThreadPoolExecutor:
    """Starting threads would cost as much as they save. A forked process has none of its parent's."""
    return ThreadPoolExecutor()
