"""Running work that releases the GIL (numba kernels, gzip, numpy) on all the cores that this process may use."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_VOLUMES_IN_FLIGHT = 8
"""Threads for work that holds a whole scan each, so that memory does not grow with the core count."""
MAX_RAW_SCANS_IN_FLIGHT = 4
"""Each takes about a gigabyte to register, and holds the GIL for part of the time."""

_own = threading.local()


class _Abandoned(BaseException):
    """Like `KeyboardInterrupt`, it must not be taken for a fault of the scan."""


def thread_count() -> int:
    """torch's thread count once it is loaded, as that follows `OMP_NUM_THREADS` and the number of ranks."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give the calling thread's torch operations this many threads. Their sums' last digits can depend on it."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def thread_map(
    function: Callable[[T], R], items: Iterable[T], limit: int = MAX_VOLUMES_IN_FLIGHT
) -> Generator[R, None, None]:
    """`map` on up to `limit` threads. Results come in order, and only a few are held ahead of the consumer."""
    threads = min(thread_count(), limit)
    if threads == 1:
        yield from map(function, items)
        return
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_own, "abandoned", abandoned))
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """End this thread's work for `thread_map`, if nobody waits for its result any more.

    Ctrl-C reaches only the main thread, so work that takes seconds calls this between its steps.
    """
    if hasattr(_own, "abandoned") and _own.abandoned.is_set():
        raise _Abandoned
