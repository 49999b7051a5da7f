"""Where a call runs, and what fits there."""

import os
from typing import Any

import jax
import numpy as np

from jaxpca._base.platforms import Platform, default_device, platform_of

# An update and the final eigensolver hold about this many d×d arrays at once.
_MATRICES_HELD = 8


def eager_platform(*arguments: Any) -> Platform | None:
    """That of the default device, if Python may read these arguments and compute for it.

    It is None under `jit` or a mesh, and if an argument is traced or lies on another device.
    """
    probe = jax.lax.stop_gradient(np.float32(0))  # traced under `jit`, and it compiles nothing
    if isinstance(probe, jax.core.Tracer) or not jax.sharding.get_abstract_mesh().empty:
        return None
    device = default_device()
    for a in jax.tree.leaves(arguments):
        if isinstance(a, jax.core.Tracer) or (isinstance(a, jax.Array) and a.devices() != {device}):
            return None
    return platform_of(device.platform)


def memory_bytes() -> int | None:
    """What a GPU or a TPU has free, or all that the host has."""
    statistics = default_device().memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", {}):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def has_room(needed: int) -> bool:
    """Whether the device has this many bytes, as far as is known."""
    return needed <= (memory_bytes() or needed)


def require_room(needed: int, what: str, advice: str) -> None:
    if not has_room(needed):
        raise ValueError(
            f"{what} need about {needed / 1e9:,.0f} GB, and the device has "
            f"{(memory_bytes() or 0) / 1e9:,.0f} GB of memory. {advice}"
        )


def require_room_for_squares(d: int, dtype: np.dtype, what: str, advice: str) -> None:
    require_room(_MATRICES_HELD * d * d * dtype.itemsize, what, advice)


def require_room_for_moments(d: int, dtype: np.dtype) -> None:
    advice = "Give fit_stream or init_moments a rank, or use fit, with solver='topk' for tall data."
    require_room_for_squares(d, dtype, f"The {d}×{d} arrays in the moments of {d} features", advice)


def round_up(count: int, fine: bool = False) -> int:
    """To a power of two or, if `fine`, to one of four sizes in each doubling."""
    step = 1 << max((count - 1).bit_length() - 3 * fine, 0)
    return -(-count // step) * step


def padded_length(n: int) -> int:
    """One of a few numbers of rows, so that few programs serve all."""
    return max(round_up(n, fine=n > 2**12), 16)


def padded_rows(n: int, d: int) -> int:
    """One of a few lengths. Wide data must stay wide, as its matrix is then the smaller one."""
    return padded_length(n) if n >= d else min(round_up(n, fine=n > 64), d - 1)
