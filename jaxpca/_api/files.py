"""Saving and loading."""

import json
import os
import warnings
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._base.floats import loses_digits
from jaxpca._base.results import Info, KernelPCAResult, Moments, PCAResult
from jaxpca._impl.files import (
    AXES,
    FORMAT_VERSION,
    STATIC,
    kind_of,
    read_arrays,
    replacing,
    require_whole,
    stored_names,
)
from jaxpca._impl.moments import of_precise_rows
from jaxpca._input.names import named, names_of
from jaxpca._model.mean import exact_mean, with_exact_mean

Saved = PCAResult | KernelPCAResult | Moments


def save(path: str | os.PathLike[str], model_or_moments: Saved, /) -> None:
    """Write a model or moments to one .npz file. A failed write leaves the old file whole.

    Parameters
    ----------
    path : str or path
        No suffix is added. If the file exists, it is replaced and keeps its permissions.
    model_or_moments : PCAResult, KernelPCAResult or Moments
        It may be a batch.

    Examples
    --------
    >>> jaxpca.save("iris.npz", jaxpca.fit(x, 2))
    """
    if not isinstance(model_or_moments, Saved):
        raise TypeError(
            "save takes a path and a PCAResult, a KernelPCAResult or Moments, got "
            f"{type(model_or_moments).__name__}."
        )
    kind = next(cls.__name__ for cls in get_args(Saved) if isinstance(model_or_moments, cls))
    names = (*AXES[kind], *STATIC[kind])
    arrays: Any = {name: np.asarray(attrgetter(name)(model_or_moments)) for name in names}
    arrays["feature_names"] = json.dumps(names_of(model_or_moments))
    if not isinstance(model_or_moments, Moments):
        mean = "mean" if kind == "PCAResult" else "kernel_mean"
        arrays[mean] = exact_mean(arrays[mean], model_or_moments.mean_remainder)
    elif (arrays["_unit"] < 0).any():
        arrays |= {"_unit": abs(arrays["_unit"]), "precise_rows": True}
    with replacing(Path(path)) as file:
        np.savez(file, jaxpca_kind=kind, format_version=FORMAT_VERSION, **arrays)


def load(path: str | os.PathLike[str], /) -> Saved:
    """Read what `save` wrote, in this or any earlier release. Nothing is unpickled.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    PCAResult, KernelPCAResult or Moments
        It is narrowed to 32 bits, with a warning, if the file has 64 and `jax_enable_x64` is off.

    Raises
    ------
    ValueError
        If the file is truncated, foreign, or from a newer format.

    Examples
    --------
    >>> jaxpca.save("iris.npz", jaxpca.fit(x, 2))
    >>> jaxpca.load("iris.npz").components.shape
    (2, 4)
    """
    arrays = read_arrays(path)
    kind = kind_of(path, arrays)
    if arrays["format_version"] < 3:
        arrays["allows_missing"] = np.array(False)
    require_whole(path, kind, arrays)
    matrix = next(arrays[name] for name, axes in AXES[kind].items() if len(axes) == 2)
    names, stored = stored_names(path, arrays, matrix.shape[-1]), matrix.dtype
    usable = jax.dtypes.canonicalize_dtype(stored)
    if usable != stored:
        warnings.warn(
            f"{path} holds {stored}, which is loaded as {usable}. To keep its precision, first "
            'call jax.config.update("jax_enable_x64", True).',
            stacklevel=2,
        )
    fields: dict[str, Any] = {name: jnp.asarray(arrays[name]) for name in AXES[kind]}
    if kind == "Moments":
        if usable != stored:  # what narrowing takes from the mean would pass for variance
            lost = arrays["mean"] - arrays["mean"].astype(usable) + arrays["_mean_error"]
            fields["_mean_error"] = jnp.asarray(lost)
        moments, is_precise = Moments(**fields), "precise_rows" in arrays or usable != stored
        return named(of_precise_rows(moments) if is_precise else moments, names)
    info = Info(**{name: fields.pop(f"info.{name}") for name in ("converged", "steps", "residual")})
    fields |= {name: bool(arrays[name]) for name in STATIC[kind]}
    fields |= {"info": info, "ddof": arrays["ddof"].item()}
    if kind == "PCAResult":
        return named(with_exact_mean(PCAResult(**fields), arrays["mean"]), names)
    if loses_digits(arrays["kernel_mean"].dtype):
        fields["kernel_mean"] = arrays["kernel_mean"]
    return named(KernelPCAResult(**fields), names)
