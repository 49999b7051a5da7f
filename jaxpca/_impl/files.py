"""The file format: one .npz of plain arrays, named as the fields are."""

import contextlib
import functools
import json
import os
import secrets
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxpca._base.results import Names, tuples

FORMAT_VERSION = 3

_SCALARS = dict.fromkeys(
    ["total_variance", "n_samples", "info.converged", "info.steps", "info.residual"], ""
)
# The arrays of each kind of file, and their axes after those of a batch.
AXES = {
    "PCAResult": {"components": "kd", "mean": "d", "scale": "d"}
    | dict.fromkeys(["explained_variance", "explained_variance_ratio", "singular_values"], "k")
    | _SCALARS,
    "KernelPCAResult": {"coefficients": "kd", "kernel_mean": "d", "scores": "dk"}
    | dict.fromkeys(["explained_variance", "explained_variance_ratio"], "k")
    | _SCALARS,
    "Moments": {"count": "", "_count_error": "", "mean": "d", "_mean_error": "d"}
    | {"_unit": "d", "_matrix": "dd", "_matrix_error": "dd"},
}
STATIC = {
    "PCAResult": ("ddof", "centered", "allows_missing"),
    "KernelPCAResult": ("ddof", "centered"),
    "Moments": (),
}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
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


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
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


def kind_of(path: str | os.PathLike[str], arrays: dict[str, np.ndarray]) -> str:
    version, kind = arrays.get("format_version", np.array(0)), str(arrays.get("jaxpca_kind", ""))
    if version.shape or version.dtype.kind not in "iu" or version < 1 or not kind:
        raise ValueError(f"{path} is not a jaxpca file: jaxpca.save did not write it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this jaxpca can read "
            f"({FORMAT_VERSION}). Upgrade jaxpca."
        )
    if kind not in AXES:
        raise ValueError(f"{path} holds a {kind}, which this jaxpca does not know. Upgrade jaxpca.")
    return kind


def require_whole(path: str | os.PathLike[str], kind: str, arrays: dict[str, np.ndarray]) -> None:
    sizes: dict[str, Any] = {}
    for name in (*AXES[kind], *STATIC[kind]):
        if name not in arrays or arrays[name].dtype.kind not in "biufc":
            raise ValueError(f"{path} is damaged: the field {name!r} is missing or not numbers.")
        shape, axes = arrays[name].shape, AXES[kind].get(name, "")
        split = len(shape) - len(axes)
        found = [("batch", shape[:split]), *zip(axes, shape[split:], strict=False)]
        if name in STATIC[kind]:
            wrong = shape != ()
        else:
            wrong = split < 0 or any(sizes.setdefault(axis, size) != size for axis, size in found)
        if wrong:
            raise ValueError(f"{path} is damaged: the field {name!r} has the shape {shape}.")


def stored_names(
    path: str | os.PathLike[str], arrays: dict[str, np.ndarray], d: int
) -> Names | None:
    if arrays["format_version"] == 1:  # which kept none
        return None
    with contextlib.suppress(KeyError, ValueError):
        names = tuples(json.loads(str(arrays["feature_names"])))
        if names is None or (isinstance(names, tuple) and len(names) == d):
            return names
    raise ValueError(f"{path} is damaged: 'feature_names' is not one name for each column.")
