"""Orthonormal sets of directions, as rows."""

import numpy as np

from jaxpca._base.host import spans
from jaxpca._base.numerics import adjoint

_PANEL_ENTRIES = 2**16


def lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(rows, rows).real)


def _panels(rows: np.ndarray) -> list[slice]:
    """The directions of wide data are a large share of its size, so they are changed in parts."""
    return spans(rows.shape[1], max(_PANEL_ENTRIES // max(len(rows), 1), 256))


def outside(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """`rows` without their parts along the orthonormal rows of `basis`.

    Each repeat shrinks what rounding has left of those parts by another factor of ε. A score
    multiplies that remainder by the deviation along the basis, which may dwarf all the others.
    """
    rows = rows.astype(np.result_type(rows, basis)) if len(basis) else rows
    for _ in range(3 if len(basis) else 0):
        parts = rows @ adjoint(basis)
        for columns in _panels(rows):
            rows[:, columns] -= parts @ basis[:, columns]
    return rows


def orthonormal(rows: np.ndarray) -> np.ndarray:
    """Gram-Schmidt of rows that are far from dependent, by Cholesky QR. It overwrites them.

    It only combines rows, and so keeps their small entries. Householder reflections would not.
    """
    gram = rows @ adjoint(rows)
    sizes = np.sqrt(gram.diagonal().real)
    lower = np.linalg.cholesky(gram / sizes / sizes[:, None])
    combination = np.linalg.inv(lower) / sizes
    for columns in _panels(rows):
        rows[:, columns] = combination @ rows[:, columns]
    return rows


def completed(basis: np.ndarray, count: int) -> np.ndarray:
    """Extend orthonormal rows to `count`, in a way that depends on their span alone."""
    if len(basis) == count:
        return basis
    random = np.random.default_rng(0).normal(size=(count - len(basis), basis.shape[1]))
    extra = np.linalg.qr(outside(random, basis).T)[0].T
    return np.concatenate([basis, outside(extra, basis)])
