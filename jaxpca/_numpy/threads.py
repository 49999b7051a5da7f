"""A share of the blocks for each core, which is faster than BLAS's own threads on each block.

Those threads also spin for a while after any call that woke them, on the cores that the next pass
needs. So BLAS is held to one thread throughout, and gets more only for a large operation.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from jaxpca._base.host import spans

T = TypeVar("T")

# BLAS's thread count belongs to the whole process. Callers take turns to change it, or one would
# restore the limit that another had set. A long turn uses all cores, so little is lost by waiting.
_turn = threading.RLock()
_holder = threading.local()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController  # the compiled kernels run without it

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def blas_threads(count: int) -> Iterator[int]:
    """Set BLAS's threads for a while, and give the number that it had.

    Apple's Accelerate has no such setting, and may use every core.
    """
    with _turn:
        before = [library.num_threads or 1 for library in _blas().lib_controllers]
        with _blas().limit(limits=count):
            yield max(before, default=os.cpu_count() or 1)


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """Around a whole computation. Its callers look for NaN and inf in what it returns."""
    with blas_threads(1) as _holder.cores, np.errstate(all="ignore"):
        yield


def cores() -> int:
    """As many as BLAS was allowed when `on_all_cores` began."""
    return _holder.cores


def sum_over(
    term: Callable[[T], Sequence[Any]],
    blocks: Sequence[T],
    most_workers: int,
    add: np.ufunc = np.add,
) -> list[np.ndarray]:
    """Add up, in 64 bits, each of the arrays that `term` gives for a block.

    BLAS gets the cores that the workers leave. With no workers, all runs on this thread alone.
    """
    cancelled = False

    def sum_share(share: slice) -> list[np.ndarray]:
        first, *others = blocks[share]
        with np.errstate(all="ignore"):
            totals = [np.asarray(a, np.result_type(a, float)) for a in term(first)]
            for block in others:
                if cancelled:
                    break
                for total, a in zip(totals, term(block), strict=True):
                    add(total, a, out=total)
                a = None  # or it would be held beside the next
        return totals

    def in_a_worker(share: slice) -> list[np.ndarray]:
        with _blas().limit(limits=threads):  # MKL and OpenMP keep a limit for each thread
            return sum_share(share)

    if not most_workers:
        return sum_share(slice(None))
    # A pool refuses work once the main thread has ended.
    workers = min(cores(), most_workers, len(blocks)) if threading.main_thread().is_alive() else 1
    threads = cores() // workers
    # Each worker has a fixed share, so the rounding does not depend on which is quicker.
    first, *others = spans(len(blocks), -(-len(blocks) // workers))
    with blas_threads(threads), ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(in_a_worker, share) for share in others]
            totals = sum_share(first)
            for future in futures:
                for total, a in zip(totals, future.result(), strict=True):
                    add(total, a, out=total)
        finally:
            cancelled = True  # so that an interrupt does not wait for the whole pass
    return totals
