"""Every form of matrix product, with its precision and its order of sums, and small helpers."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpca._base.floats import working_dtype
from jaxpca._base.program import split_axes

# float32 products default to TF32 on a GPU and to bfloat16 on a TPU.
_PRECISION = "highest"
_NARROW = 7
# A compiler may sum a narrow product from its first term to its last, which errs by up to ε/10 for
# each term. It sums wider ones in runs, and their error takes longer to grow.
SHORT_STRIP = 256
_LONG_STRIP = 2**12
_LONG_SUM = 2**17
# The terms that one product may sum, since an outlier rounds away those that follow it. That costs
# most with under 8 columns, and on tensor cores, where the large product of a split has less.
_STRIP, _SPLIT_STRIP = 1024, 512
# The small products of a split are summed in strips this many times as long as the large one.
_SPLIT_STRIPS = 8
_LANES = 8  # at most, between which the strips of a product are shared
_STRIPS_IN_LANE = 4  # at least, so that the lanes' sums stay small beside the operands
TWO_LANES = 2 * _STRIPS_IN_LANE * SHORT_STRIP  # terms

AnyArray = TypeVar("AnyArray", Array, np.ndarray)


def namespace(*arrays: Any) -> Any:
    """NumPy if none of these is a JAX array, so that one formula serves both implementations."""
    return jnp if any(isinstance(a, Array) for a in arrays) else np


def _einsum(spec: str, a: Array, b: Array) -> Array:
    dtype = working_dtype(a.dtype, b.dtype)
    return jnp.einsum(spec, a, b, precision=_PRECISION, preferred_element_type=dtype)


def _is_narrow(m: int, n: int) -> bool:
    return min(m, n) == 1 or max(m, n) <= _NARROW


def _safe_strip(m: Any, length: Any, n: Any) -> int | None:
    """How many of its `length` terms an m×n product may sum at a time, or None for all."""
    if jax.export.is_symbolic_dim(length):
        return None
    # An export may leave a number of rows open, and it is then taken to be large.
    m, n = (_LONG_STRIP if jax.export.is_symbolic_dim(side) else side for side in (m, n))
    if _is_narrow(m, n):
        return SHORT_STRIP if length > 2 * SHORT_STRIP else None
    # The strips' products must not outgrow the operands.
    return max(_LONG_STRIP, 4 * min(m, n)) if length > _LONG_SUM else None


def strip_length(side: int, narrow: bool, split: bool) -> int:
    """No shorter than half of the product's `side`, or the partial products outgrow the data."""
    strip = max(_SPLIT_STRIP if split else SHORT_STRIP if narrow else _STRIP, side // 128 * 64)
    return strip * _SPLIT_STRIPS if split else strip


def _in_strips(a: Array, axis: int, strip: int, shards: int) -> list[Array]:
    """With an axis, counted from the end, cut into whole strips, and what each shard has left."""
    before, length, after = a.shape[:axis], a.shape[axis] // shards, a.shape[axis:][1:]
    # A strip that divides the length leaves no rest, for which XLA would copy the others.
    strip = next((size for size in range(strip, strip // 2, -1) if length % size == 0), strip)
    count = length // strip
    whole, rest = jnp.split(a.reshape(*before, shards, length, *after), [count * strip], axis)
    return [whole.reshape(*before, shards * count, strip, *after), rest]


def _sum_in_lanes(products: Array) -> Array:
    """Over axis -3. A CPU's library fuses strips with their sum, and gives each sum one core."""
    *batch, count, m, n = products.shape
    lanes = 1 if count % _STRIPS_IN_LANE else math.gcd(count // _STRIPS_IN_LANE, _LANES)
    sums = products.reshape(*batch, lanes, count // lanes, m, n).sum(-3)
    return add_up(jnp.unstack(sums, axis=-3))


def _product_by_strips(a: Array, b: Array, axis: int, strip: int) -> Array:
    """The sum over this `axis` of `a` and the rows of `b`, as a sum of short products."""
    devices = max(jax.typeof(operand).sharding.mesh.size for operand in (a, b))
    shards = math.gcd(b.shape[-2], devices or 1)
    spec = "...isn,...snj->...sij" if axis == -1 else "...sni,...snj->...sij"
    pairs = zip(_in_strips(a, axis, strip, shards), _in_strips(b, -2, strip, shards), strict=True)
    parts = [_einsum(spec, *pair) for pair in pairs if math.prod(pair[1].shape[-3:-1])]
    return add_up(part.sum(-3) if shards > 1 else _sum_in_lanes(part) for part in parts)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, whatever `jax_default_matmul_precision` says, for any length."""
    if namespace(a, b) is np:
        return a @ b
    m = a.shape[-2] if a.ndim > 1 else 1
    n = b.shape[-1] if b.ndim > 1 else 1
    strip = _safe_strip(m, a.shape[-1], n)
    if strip is None:
        dtype = working_dtype(a.dtype, b.dtype)
        return jnp.matmul(a, b, precision=_PRECISION, preferred_element_type=dtype)
    if a.ndim == 1:
        return matmul(a[None], b).squeeze(-2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    return _product_by_strips(a, b, -1, strip)


def sum_of_outer(a: Array, b: Array, strip: int | None = None) -> Array:
    """`aᴴ b`, with no transpose that XLA could fold into the product that made `a`.

    Its sums are cut into strips of this length, or by default of one that is safe.
    """
    (length, m), n = a.shape[-2:], b.shape[-1]
    is_short = jax.export.is_symbolic_dim(length) or length <= _LONG_SUM
    if strip is None and is_short and _is_narrow(m, n) and a.ndim == 2 and a.dtype.itemsize > 2:
        # Written out, it is summed in runs, and its derivative over a batch is one fused pass.
        return jnp.stack([(column.conj()[:, None] * b).sum(0) for column in a.T])
    strip = strip or _safe_strip(m, length, n)
    if strip is None:
        return _einsum("...ni,...nj->...ij", a.conj(), b)
    return _product_by_strips(a.conj(), b, -2, strip)


def split_square(y: Array, strip: int | None) -> Array:
    """`yᵀy` for float32 from bfloat16 products, which run on a GPU's tensor cores.

    Three bfloat16 terms hold a float32 exactly. Of their nine products six matter, and symmetry
    makes two of those free. Tensor cores round towards zero, so the error of a sum grows in
    proportion to its length, and the one large product is cut into shorter strips.
    """
    terms = []
    for _ in range(3):
        terms.append(lax.reduce_precision(y, exponent_bits=8, mantissa_bits=7))
        y = y - terms[-1]
    high, middle, low = (term.astype(jnp.bfloat16) for term in terms)
    mixed = sum_of_outer(high, middle, strip) + sum_of_outer(high, low, strip)
    small = mixed + mixed.T + sum_of_outer(middle, middle, strip)
    return sum_of_outer(high, high, strip and strip // _SPLIT_STRIPS) + small


def adjoint(a: AnyArray) -> AnyArray:
    return a.mT.conj()


def hermitian_part(a: AnyArray) -> AnyArray:
    return a / 2 + adjoint(a) / 2


def large_rows_first(a: Any) -> tuple[Any, Any]:
    """Hermitian matrices in that order, and the index `(..., 1, d)` that takes vectors back."""
    xp, order = namespace(a), (-abs(a).max(-1)).argsort()[..., None, :]
    return xp.take_along_axis(xp.take_along_axis(a, order, -1), order.mT, -2), order.argsort()


def diagonal(a: Any) -> Any:
    """The real diagonal of Hermitian matrices `(..., d, d)`, as a slice and not a gather."""
    if split_axes(a):  # where the slice would move the whole matrix
        return jnp.where(jnp.eye(a.shape[-1], dtype=bool), a.real, 0).sum(-1)
    return a.reshape(*a.shape[:-2], -1)[..., :: a.shape[-1] + 1].real


def abs2(a: AnyArray) -> AnyArray:
    """`|a|²`, smooth at zero."""
    return a.real**2 + a.imag**2 if a.dtype.kind == "c" else a * a


def squared_norms(rows: Array) -> Array:
    if rows.shape[-1] <= _LONG_SUM:
        return abs2(rows).sum(-1)
    return sum_of_outer(rows[..., None], rows[..., None])[..., 0, 0].real


def norms(rows: Array) -> Array:
    return jnp.sqrt(squared_norms(rows))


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


def inverse_root(a: Array) -> Array:
    """`1 / sqrt(a)` in one kernel, and 0 with a zero derivative where `a` is not positive."""
    return lax.rsqrt(jnp.where(a <= 0, jnp.inf, a))
