"""Floating point: which dtype to compute in, and arithmetic that is exact."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

_default_float = jax.make_user_context(default_value=None)


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum and, exactly, what the rounding lost (Knuth)."""
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


def _refuse_on_a_tpu(*_: object) -> NoReturn:
    raise TypeError(
        "jaxpca cannot compute in float64 or complex128 on a TPU. Cast the data to 32 bits, or "
        'run the call under jax.default_device("cpu").'
    )


# The identity, for a float64 whose bits are read. A TPU only emulates the type, in other bits.
_ieee_double = Primitive("jaxpca_ieee_double")
_ieee_double.def_impl(lambda a: a)
_ieee_double.def_abstract_eval(lambda a: a)
batching.defvectorized(_ieee_double)
mlir.register_lowering(_ieee_double, lambda _, a: [a])
mlir.register_lowering(_ieee_double, _refuse_on_a_tpu, "tpu")


def _bits(a: Array) -> tuple[Array, Any, Any]:
    """`a` as integers, the integer of 1.0, and the mask of the sign and the exponent."""
    info = jnp.finfo(a.dtype)
    integer = np.dtype(f"int{info.bits}")
    a = _ieee_double.bind(lax.stop_gradient(a)) if info.bits == 64 else a
    bits = lax.bitcast_convert_type(a, integer)
    return bits, np.ones((), a.dtype).view(integer)[()], integer.type(-1 << info.nmant)


def power_of_two(a: Any) -> Any:
    """A power of two near `a >= 0`, or 1 for 0. Dividing by it is exact and cannot overflow."""
    if not isinstance(a, Array):
        return np.ldexp(1.0, np.minimum(np.maximum(np.frexp(a)[1], -1000), 1000))
    info = jnp.finfo(a.dtype)
    bits, _, exponent = _bits(jnp.where(a > 0, jnp.clip(a, info.tiny / info.eps, info.max / 4), 1))
    return lax.bitcast_convert_type(bits & exponent, a.dtype)


def near_one(a: Array, axis: int | None = -1) -> Array:
    """Scaled exactly along an axis, so that no product with it overflows or underflows."""
    return a * reciprocal(power_of_two(abs(lax.stop_gradient(a)).max(axis, keepdims=True)))


def power_near_root(a: Array) -> Array:
    """A power of two near `sqrt(a)`, for `a >= 0`. It is neither 0 nor inf."""
    bits, one, exponent = _bits(a)
    return lax.bitcast_convert_type(((bits >> 1) + (one >> 1)) & exponent, a.dtype)


def reciprocal(power: Array) -> Array:
    """`1 / power` for a power of two. XLA would spend a kernel on a division."""
    bits, one, _ = _bits(power)
    return lax.bitcast_convert_type(one + (one - bits), power.dtype)


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def real_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


@functools.cache
def _promoted(*dtypes: np.dtype) -> np.dtype | None:
    native = [dtype.newbyteorder("=") for dtype in dtypes]
    inexact = [dtype for dtype in native if jnp.issubdtype(dtype, jnp.inexact)]
    widened = [dtype if dtype.itemsize >= 4 else np.dtype("float32") for dtype in inexact]
    return np.result_type(*widened) if widened else None


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype that inputs of these dtypes compute in: at least 32 bits, and never integer."""
    dtype = _promoted(*[np.dtype(dtype) for dtype in dtypes])
    if dtype is None:
        dtype = np.dtype(_default_float.value or float)
    return jax.dtypes.canonicalize_dtype(dtype)


@contextlib.contextmanager
def allowing_64_bits() -> Iterator[None]:
    """For some steps of a program. Integers are still computed in the caller's default float."""
    with _default_float(working_dtype(int).name), jax.enable_x64(True):
        yield


def exact_dtype(dtype: np.dtype) -> np.dtype:
    """The narrowest dtype of BLAS that holds every value of this one, or else the widest."""
    if dtype.kind == "c":
        return np.dtype("complex64" if dtype.itemsize == 8 else "complex128")
    is_narrow = dtype.itemsize < 4 or (dtype.kind == "f" and dtype.itemsize == 4)
    return np.dtype("float32" if is_narrow else "float64")


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """float64, or complex128 for a complex dtype."""
    return np.result_type(dtype, np.float64)


def stored_rounding(dtype: np.dtype) -> float:
    """The relative error of a value that was computed and then kept in this dtype."""
    return 0.0 if dtype.kind in "biu" else epsilon(exact_dtype(dtype))


def loses_digits(dtype: np.dtype) -> bool:
    """Whether JAX computes values of this dtype in one that is too narrow for them."""
    return exact_dtype(dtype).itemsize > working_dtype(dtype).itemsize


def split_float(a: Any, dtype: DTypeLike) -> tuple[Any, Any]:
    """`a` rounded to `dtype`, and in that dtype too, what the rounding lost."""
    high = a.astype(dtype)
    return high, (a - high).astype(dtype)


def split_integers(a: Any) -> tuple[Any, Any]:
    """Two terms whose sum is `a`, and which floats of the same width hold exactly."""
    low = a & 2047
    return a - low, low


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Trace under JAX's default promotion rules, even if the caller's are strict."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def require_castable(name: str, a: Any, dtype: DTypeLike) -> None:
    if jnp.iscomplexobj(a) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex but the data is real. Make the data complex too.")


def cast(name: str, a: Array, dtype: DTypeLike) -> Array:
    require_castable(name, a, dtype)
    return a.astype(dtype)
