"""Which matrix is solved, and by what."""

from typing import NamedTuple

# Iterating takes about ten passes with a block of k + 8 vectors, each of four operations an entry.
_DENSE_FROM = 48
_SPARSE_FROM, _SPARSE_SHARE = 256, 8
EXACT_UP_TO = 4096  # the side of the matrix that is formed if an iteration is slow


class Plan(NamedTuple):
    route: str  # "covariance", "gram" or "matrix-free"
    solver: str  # "eigh" or "topk"
    reason: str


def iterates(size: int, k: int) -> bool:
    """Whether Lanczos beats LAPACK on dense data or a dense matrix."""
    return size >= _DENSE_FROM * (k + 8)


def formed_plan(n: int, d: int) -> Plan:
    if n < d:
        return Plan("gram", "eigh", f"The data is wide, so its matrix has the side n = {n:,}.")
    return Plan("covariance", "eigh", "Forming the covariance takes one pass over the data.")


def choose_plan(n: int, d: int, k: int, sparse: bool) -> Plan:
    size = min(n, d)
    if iterates(size, k) or (sparse and size >= max(_SPARSE_FROM, _SPARSE_SHARE * k)):
        reason = f"Few components are wanted of a large matrix: {k} of {size:,}."
        return Plan("matrix-free", "topk", reason)
    return formed_plan(n, d)
