"""A share of the blocks for each core, which is faster than BLAS's own threads on each block."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from jaxpca._base.host import spans

T = TypeVar("T")

# BLAS's thread count belongs to the whole process. Callers take turns to change it, or one would
# restore the limit that another had set. Each turn uses all cores, so little is lost by waiting.
_turn = threading.RLock()
_cores: list[int] = []  # the count before each limit of the current turn


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def shared_cores(most_workers: float = np.inf) -> Iterator[int]:
    """Divide the cores that BLAS may use between workers, and give the number of those."""
    with _turn:
        counts = [library.num_threads for library in _blas().lib_controllers]
        cores = _cores[0] if _cores else max(counts, default=1)
        workers = int(max(1, min(cores, most_workers)))
        _cores.append(cores)
        try:
            with _blas().limit(limits=cores // workers):
                yield workers
        finally:
            _cores.pop()


def sum_over(
    term: Callable[[T], Sequence[Any]],
    blocks: Sequence[T],
    most_workers: float = np.inf,
    add: np.ufunc = np.add,
) -> list[np.ndarray]:
    """Add up, in 64 bits, each of the arrays that `term` gives for a block."""
    cancelled = False

    @np.errstate(all="ignore")  # the callers look for NaN and inf in the sums
    def sum_share(share: slice) -> list[np.ndarray]:
        first, *others = blocks[share]
        totals = [np.asarray(a, np.result_type(a, float)) for a in term(first)]
        for block in others:
            if cancelled:
                break
            for total, a in zip(totals, term(block), strict=True):
                add(total, a, out=total)
        return totals

    if len(blocks) == 1:
        return sum_share(slice(None))
    with shared_cores(min(most_workers, len(blocks))) as workers:
        # Each worker has a fixed share, so the rounding does not depend on which is quicker.
        first, *others = spans(len(blocks), -(-len(blocks) // workers))
        with ThreadPoolExecutor(workers) as pool:
            try:
                futures = [pool.submit(sum_share, share) for share in others]
                totals = sum_share(first)
                for future in futures:
                    for total, a in zip(totals, future.result(), strict=True):
                        add(total, a, out=total)
            finally:
                cancelled = True  # so that an interrupt does not wait for the whole pass
    return totals


def for_each(work: Callable[[T], None], blocks: Sequence[T], most_workers: float = np.inf) -> None:
    def term(block: T) -> tuple[()]:
        work(block)
        return ()

    sum_over(term, blocks, most_workers)
