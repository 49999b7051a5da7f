"""Saving and loading."""

import contextlib
import functools
import json
import os
import secrets
import stat
import warnings
import zipfile
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._base.floats import loses_digits
from jaxpca._base.results import Info, KernelPCAResult, Moments, Names, PCAResult, Sketch, tuples
from jaxpca._data.moments import of_precise_rows
from jaxpca._input.names import named, names_of
from jaxpca._model.mean import exact_mean, with_exact_mean

FORMAT_VERSION = 3
_SCALARS = dict.fromkeys(
    ["total_variance", "n_samples", "info.converged", "info.steps", "info.residual"], ""
)
_COLUMNS = {"count": "", "_count_error": "", "mean": "d", "_mean_error": "d", "_unit": "d"}
# The arrays of each kind of file, and their axes after those of a batch.
_AXES = {
    "PCAResult": {"components": "kd", "mean": "d", "scale": "d"}
    | dict.fromkeys(["explained_variance", "explained_variance_ratio", "singular_values"], "k")
    | _SCALARS,
    "KernelPCAResult": {"coefficients": "kd", "kernel_mean": "d", "scores": "dk"}
    | dict.fromkeys(["explained_variance", "explained_variance_ratio"], "k")
    | _SCALARS,
    "Moments": _COLUMNS | {"_matrix": "dd", "_matrix_error": "dd"},
    "Sketch": _COLUMNS | {"_matrix": "d", "_matrix_error": "d", "_rows": "kd", "_lost": ""},
}
_STATIC = {
    "PCAResult": ("ddof", "centered", "allows_missing"),
    "KernelPCAResult": ("ddof", "centered"),
    "Moments": (),
    "Sketch": (),
}
Saved = PCAResult | KernelPCAResult | Sketch | Moments


def save(path: str | os.PathLike[str], model_or_moments: Saved, /) -> None:
    """Write a model or moments to one .npz file. A failed write leaves the old file whole.

    Parameters
    ----------
    path : str or path
        No suffix is added. If the file exists, it is replaced and keeps its permissions.
    model_or_moments : PCAResult, KernelPCAResult, Moments or Sketch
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
    names = (*_AXES[kind], *_STATIC[kind])
    arrays: Any = {name: np.asarray(attrgetter(name)(model_or_moments)) for name in names}
    arrays["feature_names"] = json.dumps(names_of(model_or_moments))
    if not isinstance(model_or_moments, Moments):
        mean = "mean" if kind == "PCAResult" else "kernel_mean"
        arrays[mean] = exact_mean(arrays[mean], model_or_moments.mean_remainder)
    elif (arrays["_unit"] < 0).any():
        arrays |= {"_unit": abs(arrays["_unit"]), "precise_rows": True}
    with _replacing(Path(path)) as file:
        np.savez(file, jaxpca_kind=kind, format_version=FORMAT_VERSION, **arrays)


def load(path: str | os.PathLike[str], /) -> Saved:
    """Read what `save` wrote, in this or any earlier release. Nothing is unpickled.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    PCAResult, KernelPCAResult, Moments or Sketch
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
    arrays = _read_arrays(path)
    kind = _kind_of(path, arrays)
    if arrays["format_version"] < 3:
        arrays["allows_missing"] = np.array(False)
    _require_whole(path, kind, arrays)
    matrix = next(arrays[name] for name, axes in _AXES[kind].items() if len(axes) == 2)
    names, stored = _stored_names(path, arrays, matrix.shape[-1]), matrix.dtype
    usable = jax.dtypes.canonicalize_dtype(stored)
    if usable != stored:
        warnings.warn(
            f"{path} holds {stored}, which is loaded as {usable}. To keep its precision, first "
            'call jax.config.update("jax_enable_x64", True).',
            stacklevel=2,
        )
    fields: dict[str, Any] = {name: jnp.asarray(arrays[name]) for name in _AXES[kind]}
    if "count" in fields:
        if usable != stored:  # what narrowing takes from the mean would pass for variance
            lost = arrays["mean"] - arrays["mean"].astype(usable) + arrays["_mean_error"]
            fields["_mean_error"] = jnp.asarray(lost)
        moments = (Sketch if kind == "Sketch" else Moments)(**fields)
        is_precise = "precise_rows" in arrays or usable != stored
        return named(of_precise_rows(moments) if is_precise else moments, names)
    info = Info(**{name: fields.pop(f"info.{name}") for name in ("converged", "steps", "residual")})
    fields |= {name: bool(arrays[name]) for name in _STATIC[kind]}
    fields |= {"info": info, "ddof": arrays["ddof"].item()}
    if kind == "PCAResult":
        return named(with_exact_mean(PCAResult(**fields), arrays["mean"]), names)
    if loses_digits(arrays["kernel_mean"].dtype):
        fields["kernel_mean"] = arrays["kernel_mean"]
    return named(KernelPCAResult(**fields), names)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A draft that takes the place of `path` once it is whole, and is never more readable."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: its folder does not exist.")
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else ValueError
        raise error(f"Cannot save to {path}: it exists and is not a regular file.")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    draft = target.with_name(f".jaxpca-{secrets.token_hex(8)}.tmp")
    create = functools.partial(os.open, mode=0o666 if mode is None else mode)
    try:
        with open(draft, "xb", opener=create) as file:
            if mode is not None:
                draft.chmod(mode)  # the umask may have narrowed it
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can open or sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            # NumPy trusts an array's header, and may stop reading before the checksum.
            if damaged := zipfile.ZipFile(file).testzip():
                raise ValueError(f"{damaged} fails its checksum")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
        except Exception as error:  # zipfile and NumPy's parser raise many kinds
            message = f"{path} is truncated, damaged or not a jaxpca file: {error}"
            raise ValueError(message) from error


def _kind_of(path: str | os.PathLike[str], arrays: dict[str, np.ndarray]) -> str:
    version, kind = arrays.get("format_version", np.array(0)), str(arrays.get("jaxpca_kind", ""))
    if version.shape or version.dtype.kind not in "iu" or version < 1 or not kind:
        raise ValueError(f"{path} is not a jaxpca file: jaxpca.save did not write it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this jaxpca can read "
            f"({FORMAT_VERSION}). Upgrade jaxpca."
        )
    if kind not in _AXES:
        raise ValueError(f"{path} holds a {kind}, which this jaxpca does not know. Upgrade jaxpca.")
    return kind


def _require_whole(path: str | os.PathLike[str], kind: str, arrays: dict[str, np.ndarray]) -> None:
    sizes: dict[str, Any] = {}
    for name in (*_AXES[kind], *_STATIC[kind]):
        if name not in arrays or arrays[name].dtype.kind not in "biufc":
            raise ValueError(f"{path} is damaged: the field {name!r} is missing or not numbers.")
        shape, axes = arrays[name].shape, _AXES[kind].get(name, "")
        split = len(shape) - len(axes)
        found = [("batch", shape[:split]), *zip(axes, shape[split:], strict=False)]
        if name in _STATIC[kind]:
            wrong = shape != ()
        else:
            wrong = split < 0 or any(sizes.setdefault(axis, size) != size for axis, size in found)
        if wrong:
            raise ValueError(f"{path} is damaged: the field {name!r} has the shape {shape}.")


def _stored_names(
    path: str | os.PathLike[str], arrays: dict[str, np.ndarray], d: int
) -> Names | None:
    if arrays["format_version"] == 1:  # which kept none
        return None
    with contextlib.suppress(KeyError, ValueError):
        names = tuples(json.loads(str(arrays["feature_names"])))
        if names is None or (isinstance(names, tuple) and len(names) == d):
            return names
    raise ValueError(f"{path} is damaged: 'feature_names' is not one name for each column.")
