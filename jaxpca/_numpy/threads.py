"""A share of the blocks for each core, which is faster than BLAS's own threads on each block.

Those threads also spin for a while after any call that woke them, on the cores that the next pass
needs. So BLAS is held to one thread throughout, and gets more only for a large operation.
"""

import contextlib
import functools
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
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController  # the compiled kernels run without it

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextlib.contextmanager
def blas_threads(count: int) -> Iterator[int]:
    """Set BLAS's threads for a while, and give the number that it had."""
    with _turn:
        before = [library.num_threads or 1 for library in _libraries()]
        try:
            for library in _libraries():
                library.set_num_threads(count)
            yield max(before, default=1)
        finally:
            for library, threads in zip(_libraries(), before, strict=True):
                library.set_num_threads(threads)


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

    if not most_workers:
        return sum_share(slice(None))
    workers = min(cores(), most_workers, len(blocks))
    # Each worker has a fixed share, so the rounding does not depend on which is quicker.
    first, *others = spans(len(blocks), -(-len(blocks) // workers))
    with blas_threads(cores() // workers), ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(sum_share, share) for share in others]
            totals = sum_share(first)
            for future in futures:
                for total, a in zip(totals, future.result(), strict=True):
                    add(total, a, out=total)
        finally:
            cancelled = True  # so that an interrupt does not wait for the whole pass
    return totals
