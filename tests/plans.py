"""Steer small data to the plans of large data, and check that it gets there.

The package's thresholds are private, so tests change them only through this module.
"""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from jaxpca._base.platforms import force_platform as force_platform
from jaxpca._engine.tuning import TUNING
from jaxpca._input import placement

MATRIX_FREE = {"unblocked_bytes": 0, "matrix_free_from": 1, "topk_from": 1, "topk_share": 0.2}
_thresholds = jax.make_user_context(default_value=None)  # keeps their programs apart in jit's cache


@contextlib.contextmanager
def tuned(**changes):
    """Other thresholds, on every platform."""
    changed = {platform: tuning._replace(**changes) for platform, tuning in TUNING.items()}
    with mock.patch.dict(TUNING, changed), _thresholds(tuple(changed.values())):
        yield


def in_one_program():
    """Send NumPy data through the program that `jit` compiles. Its bad values still raise."""
    return mock.patch.object(placement, "eager_platform", return_value=None)


def as_for_an_accelerator():
    """Pad NumPy data and send it to the device, whose plans stay its own."""
    real = placement.eager_platform
    return mock.patch.object(placement, "eager_platform", lambda *a: real(*a) and "gpu")


@contextlib.contextmanager
def in_small_blocks():
    """Cut small data into many blocks, in both implementations. NumPy gets two workers."""
    with (
        tuned(unblocked_bytes=0, block_bytes=1024),
        mock.patch.multiple("jaxpca._numpy.rows", BLOCK_BYTES=1024, _DEPTH=16),
        mock.patch("jaxpca._numpy.rows._ENTRIES", 64),
        mock.patch("jaxpca._numpy.threads.cores", lambda: 2),
        mock.patch("jaxpca._numpy.rows.cores", lambda: 2),
    ):
        yield


@contextlib.contextmanager
def in_small_parcels():
    """Send host rows to the device about a thousand at a time, and keep their scores there."""
    with (
        mock.patch("jaxpca._input.chunks._PARCEL_BYTES", 0),
        mock.patch("jaxpca._input.rowwise._CUT_ON_THE_HOST", 1000),
    ):
        yield


def with_device_memory(nbytes):
    return mock.patch.object(placement, "memory_bytes", return_value=nbytes)


def with_library_batches_of(matrices):
    return mock.patch("jaxpca._base.linalg.MOST_MATRICES", matrices)


def certifying_up_to(size):
    return mock.patch("jaxpca._api.verify.CERTIFIED_SIZE", size)


IMPLEMENTATIONS = {
    "numpy": contextlib.nullcontext,
    "xla": in_one_program,
    "padded": as_for_an_accelerator,
}


def by(*implementations):
    """Run a test by these, in the place of the two that the fixture gives."""

    def mark(test):
        test = pytest.mark.parametrize("implementation", implementations, indirect=True)(test)
        return pytest.mark.usefixtures("implementation")(test)

    return mark


def assert_plan(shape, k, solver, route, asked="auto", dtype=np.float32):
    plan = jaxpca.explain(jax.ShapeDtypeStruct(shape, dtype), k, solver=asked)
    assert (plan.solver, plan.route) == (solver, route)


def _numpy_for(*arrays):
    """Host data must stay on the host, where bad values raise."""
    return jnp if any(isinstance(a, jax.Array) for a in arrays) else np


def fit_by(solver, x, k=None, weights=None, **options):
    """A fit that is sure to run this solver.

    "topk" hands small matrices to "eigh", so it gets more columns, of zeros, and rows of weight 0.
    """
    *batch, n, d = x.shape
    k = k or min(n, d)
    padded = solver == "topk" and jaxpca.explain(x, k, solver=solver).solver != solver
    if padded:
        rows, columns = ((0, max(4 * k + 40 - side, 0)) for side in (n, d))
        leading = [(0, 0)] * len(batch)
        x = _numpy_for(x).pad(x, [*leading, rows, columns])
        if rows[1]:
            weights = np.ones((*batch, n), bool) if weights is None else weights
            weights = _numpy_for(weights).pad(weights, [*leading, rows])
    assert solver in ("auto", jaxpca.explain(x, k, solver=solver).solver)
    fit = jaxpca.fit_batch if batch else jaxpca.fit
    model = fit(x, k, solver=solver, weights=weights, **options)
    names = ("components", "mean", "scale") if padded else ()
    return dataclasses.replace(model, **{name: getattr(model, name)[..., :d] for name in names})


def fit_in_a_batch(x, k=None, weights=None, **options):
    copies = 2 if x.size > 10_000 else 32
    x, weights = jax.tree.map(lambda a: _numpy_for(a).stack([a] * copies), (x, weights))
    return jax.tree.map(lambda a: a[-1], jaxpca.fit_batch(x, k, weights=weights, **options))
