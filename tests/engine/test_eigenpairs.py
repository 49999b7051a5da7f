"""The contract of `eigenpairs`, by every plan, against NumPy in float64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from jaxpca._base.platforms import Target, force_platform
from jaxpca._data.problem import Options
from jaxpca._engine.plan import choose_plan
from jaxpca._engine.sizes import Shape
from tests.plans import tuned
from tests.reference import (
    assert_eigenpairs,
    assert_relative,
    central,
    element,
    normal,
    precision_for,
    with_eigenvalues,
)


def hard_matrices(d, dtype):
    """Of every sign and rank, tied, graded, extreme, and with structure."""
    line, index = np.linspace(1, 0.1, d), np.arange(d)
    spectra = [line, -line, line - 0.5, line * (index < 2), -line * (index < 2), 0 * line]
    spectra += [line**0, (-1.0) ** index, index % 3 - 1, 0.1**index, (-0.1) ** index]
    spectra += [1e30 * (line - 0.7), 1e-30 * (line - 0.7), 1 + 1e-6 * line]
    spectra += [np.where(index == 0, -1, 1e-4 * line), *normal((3, d), float)]
    ones, noise = np.ones((d, d)), normal((d, d), dtype)
    noise = (noise + noise.T.conj()) / 2
    path = (np.eye(d, k=1) + np.eye(d, k=-1)) / 2
    plain = [ones, ones - np.eye(d), np.eye(d)[::-1], np.diag(line - 0.5), path, noise]
    plain += [noise * np.outer(0.1**index, 0.1**index)]
    return np.concatenate([with_eigenvalues(spectra, dtype), plain]).astype(dtype)


# What is asked for, the size, k, the dtype, whether the data counts as large, and what runs.
PLANS = [
    ("auto", 1, 1, "float32", False, "jacobi"),
    ("auto", 3, 3, "float32", True, "jacobi"),
    ("auto", 1, 1, "float32", True, "jacobi"),
    ("auto", 4, 2, "float64", True, "jacobi"),
    ("auto", 3, 2, "complex64", False, "jacobi"),
    ("auto", 8, 8, "float32", True, "tridiagonal"),
    ("auto", 8, 3, "complex64", True, "tridiagonal"),
    ("auto", 20, 1, "complex64", True, "tridiagonal"),
    ("auto", 40, 2, "complex128", True, "tridiagonal"),
    ("auto", 40, 40, "float32", False, "eigh"),
    ("auto", 256, 2, "float32", True, "topk"),
    ("svd", 6, 2, "float64", False, "eigh"),
    ("jacobi", 17, 17, "float32", False, "jacobi"),
    ("topk", 64, 3, "float32", False, "topk"),
    ("topk", 64, 2, "complex128", False, "topk"),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("solver", "d", "k", "dtype", "large", "runs"), PLANS)
def test_hard_matrices(solver, d, k, dtype, large, runs):
    a = hard_matrices(d, dtype)
    with precision_for(dtype), tuned(unblocked_bytes=0) if large else contextlib.nullcontext():
        shape = Shape(len(a), None, d, np.dtype(dtype), 1, signs="any")
        plan = choose_plan(shape, Options(k, solver), Target("cpu", False))
        assert plan.first.solver.name == runs
        # The smallest differ by a sign alone, so a few plans stand for all.
        others = {3: "magnitude", 8: "magnitude", 256: "magnitude"}.get(d, "smallest")
        for which in {"largest", others} if d in (3, 8, 64, 256) else [others]:
            found = jaxpca.eigenpairs(a, k, which=which, solver=solver)
            assert found.vectors.dtype == dtype and found.values.dtype == np.finfo(dtype).dtype
            # The smallest values of the last matrix are far beyond the range of float32.
            if k == 40:
                assert not found.info.converged[-1]
                found, a = found[:-1], a[:-1]
            assert_eigenpairs(found, a, which, by_entries=True)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("platform", "d", "dtype"),
    [("gpu", 3, "float32"), ("gpu", 6, "float32"), ("tpu", 6, "complex64")],
)
def test_the_plans_of_accelerators(platform, d, dtype):
    a = np.tile(hard_matrices(d, dtype), (43, 1, 1))
    with force_platform(platform), tuned(unblocked_bytes=0):
        found = jax.device_get(jaxpca.eigenpairs(a, 2, which="smallest"))
    # Without float64, a few that mix only small entries are flagged.
    kept = found.info.converged | (platform != "tpu")
    assert kept.mean() > 0.8
    assert_eigenpairs(found[kept], a[kept], "smallest", by_entries=True)


def test_nested_vmap_and_bad_elements():
    a = hard_matrices(5, "float32")[1:].reshape(4, 6, 5, 5)
    a[3, 0, 1, 2], a[3, 1, 4, 4] = np.nan, np.inf
    smallest = functools.partial(jaxpca.eigenpairs, k=2, which="smallest")
    for found in jax.jit(jax.vmap(jax.vmap(smallest)))(a), smallest(jnp.asarray(a)):
        assert_eigenpairs(element(found, slice(3)), a[:3], "smallest")
        assert_eigenpairs(element(found, (3, slice(2, 6))), a[3, 2:], "smallest")
        assert np.isnan(found.values[3, :2]).all() and np.isnan(found.vectors[3, :2]).all()
        assert not found.info.converged[3, :2].any()


def loss_of(pairs, target):
    values, vectors = pairs
    return (jnp.sin(values) * jnp.arange(1, len(values) + 1)).sum() + (vectors * target).real.sum()


def by_numpy(a, k, which):
    values, columns = np.linalg.eigh((a + a.T.conj()) / 2)
    order = np.argsort({"smallest": values, "largest": -values, "magnitude": -abs(values)}[which])[
        :k
    ]
    rows = columns.T[order]
    pivots = rows[np.arange(k), abs(rows).argmax(1)]
    return values[order], rows * (abs(pivots) / pivots)[:, None]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("solver", "d", "k", "which", "dtype"),
    [
        ("auto", 5, 5, "largest", "float64"),
        ("auto", 5, 2, "smallest", "complex128"),
        ("topk", 48, 2, "smallest", "float64"),
        ("auto", 5, 2, "magnitude", "float64"),
    ],
)
def test_derivatives_to_second_order(x64, solver, d, k, which, dtype):
    line, target = np.linspace(0, 1, d) ** 0.5, normal((k, d), dtype, 1)
    direction = normal((d, d), dtype, 2) / d

    def loss(t, a):
        found = jaxpca.eigenpairs(a + t * direction, k, which=which, solver=solver)
        return loss_of((found.values, found.vectors), target)

    both = jax.jit(jax.value_and_grad(jax.grad(loss)))
    tied_beyond = np.where(np.arange(d) < k, line, 2)
    tied_beyond = tied_beyond - 2 if which == "magnitude" else tied_beyond
    for spectrum in line + 1, line - 0.6, line, -1 - line, tied_beyond:
        a = with_eigenvalues(spectrum, dtype)

        def exact(t, a=a):
            return loss_of(by_numpy(a + t * direction, k, which), target)

        first, second = both(0.0, a)
        assert_relative(first, central(exact), 1e-6)
        assert_relative(second, (exact(1e-4) - 2 * exact(0) + exact(-1e-4)) / 1e-8, 1e-4, 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(("d", "large"), [(5, False), (5, True), (4, True)])
def test_ties_have_finite_gradients_that_are_right_where_one_exists(d, large):
    spectra = [[-1, -1, 0.5, 2, 2], [0, 0, 1, 1, 1], [-2, -2, 0, 0, 0], [1] * 5, [0] * 5] * 4
    a, target = with_eigenvalues(np.array(spectra)[:, :d]), normal((d, d))

    def loss(a):
        found = jaxpca.eigenpairs(a, 2, which="smallest")
        return found.values.sum() + (found.vectors @ target * found.vectors).sum()

    with tuned(unblocked_bytes=0) if large else contextlib.nullcontext():
        gradient = np.asarray(jax.jit(jax.grad(loss))(a))
    assert abs(gradient).max() < 20
    for index in range(3):
        direction = normal((d, d), float, index)

        def exact(t, index=index, direction=direction):
            values, vectors = by_numpy(a[index] + t * direction, 2, "smallest")
            return values.sum() + (vectors @ target * vectors).sum()

        assert_relative((gradient[index] * direction).sum(), central(exact), 1e-4, 1e-5)
