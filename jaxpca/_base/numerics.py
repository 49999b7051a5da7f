"""Small numerical helpers, and the one matrix product with its precision."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpca._base.floats import working_dtype

# float32 products default to TF32 on a GPU and to bfloat16 on a TPU.
_PRECISION = "highest"
_NARROW = 7

AnyArray = TypeVar("AnyArray", Array, np.ndarray)


def namespace(*arrays: Any) -> Any:
    """NumPy if none of these is a JAX array, so that one formula serves both implementations."""
    return jnp if any(isinstance(a, Array) for a in arrays) else np


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, whatever `jax_default_matmul_precision` says."""
    if namespace(a, b) is np:
        return a @ b
    dtype = working_dtype(a.dtype, b.dtype)
    return jnp.matmul(a, b, precision=_PRECISION, preferred_element_type=dtype)


def sum_of_outer(a: Array, b: Array) -> Array:
    """`aᴴ b`, with no transpose that XLA could fold into the product that made `a`.

    A library sums a very narrow product from first row to last, and loses digits. Written out, it
    is summed pairwise, and its derivative over a large batch is one elementwise pass.
    """
    narrow = a.shape[-1] == 1 or max(a.shape[-1], b.shape[-1]) <= _NARROW
    if narrow and a.ndim == 2 and a.dtype.itemsize > 2:
        return jnp.stack([(column.conj()[:, None] * b).sum(0) for column in a.T])
    dtype = working_dtype(a.dtype, b.dtype)
    spec = "...ni,...nj->...ij"
    return jnp.einsum(spec, a.conj(), b, precision=_PRECISION, preferred_element_type=dtype)


def adjoint(a: AnyArray) -> AnyArray:
    return a.mT.conj()


def hermitian_part(a: Array) -> Array:
    return a / 2 + adjoint(a) / 2


def diagonal(a: Array) -> Array:
    """The real diagonal of Hermitian matrices `(..., d, d)`, as a slice and not a gather."""
    return a.reshape(*a.shape[:-2], -1)[..., :: a.shape[-1] + 1].real


def abs2(a: AnyArray) -> AnyArray:
    """`|a|²`, smooth at zero."""
    return a.real**2 + a.imag**2 if a.dtype.kind == "c" else a * a


def norms(rows: Array) -> Array:
    return jnp.sqrt(abs2(rows).sum(-1))


def add_up(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def divide(a: ArrayLike, b: AnyArray) -> AnyArray:
    """`a / b`, and 0 with a zero derivative where `b` is 0."""
    xp = namespace(a, b)
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))


def root(a: AnyArray) -> AnyArray:
    """`sqrt(a)`, and 0 with a zero derivative where `a` is not positive. NaN stays NaN."""
    xp = namespace(a)
    return xp.where(a <= 0, 0, xp.sqrt(xp.where(a <= 0, 1, a)))
