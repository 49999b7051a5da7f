"""Steer small data to a chosen plan, and check that it gets there."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from jaxpca._engine.tuning import TUNING

_thresholds = jax.make_user_context(default_value=None)  # keeps their programs apart in jit's cache


@contextlib.contextmanager
def tuned(**changes):
    """Other thresholds, on every platform."""
    changed = {platform: tuning._replace(**changes) for platform, tuning in TUNING.items()}
    with mock.patch.dict(TUNING, changed), _thresholds(tuple(changed.values())):
        yield


def in_one_program():
    """Fit NumPy data by the program that JAX arrays get. Its bad values still raise."""
    return mock.patch("jaxpca._api.fit.host_platform", return_value=None)


def in_small_tiles():
    return tuned(lean_bytes=0, host_bytes=4096, block_bytes=1024)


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
