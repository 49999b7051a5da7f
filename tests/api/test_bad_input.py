import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxpca
from tests.reference import SOLVERS, assert_promise, element, f32, normal, with_spectrum

X = normal((10, 3))


def changed(a, index, value):
    a = np.array(a)
    a[index] = value
    return a


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X[0], {}, ValueError, r"\(3,\).*reshape"),
        (X[None], {}, ValueError, "fit_batch"),
        (X[:0], {}, ValueError, r"empty axis.*\(0, 3\)"),
        (X[:, :0], {}, ValueError, "empty axis"),
        (X, {"n_components": 0}, ValueError, "between 1 and .* 3, got 0"),
        (X, {"n_components": 4}, ValueError, "between 1 and .* 3, got 4"),
        (X, {"n_components": 0.9}, TypeError, "0.9.*components_for_variance"),
        (X, {"n_components": True}, TypeError, "integer"),
        (X, {"solver": "arpack"}, ValueError, "'arpack'.*'topk'"),
        (X, {"whiten": True}, TypeError, "whiten"),
        (X, {"scale": "yes"}, TypeError, "scale must be True or False"),
        (X, {"ddof": -1}, ValueError, "ddof"),
        (X, {"tol": -1.0}, ValueError, "tol"),
        (X, {"max_steps": 0}, ValueError, "max_steps"),
        (X, {"key": 0}, TypeError, r"jax.random.key"),
        (X, {"init": X}, ValueError, r"init must have shape \(3, 3\), got \(10, 3\)"),
        (X, {"init": np.eye(3) * 1j}, TypeError, "init is complex"),
        (X, {"weights": np.ones(9)}, ValueError, r"\(10,\), got \(9,\)"),
        (changed(X, (4, 2), np.nan), {}, ValueError, "NaN in row 4, column 2"),
        (changed(X, (5, 1), -np.inf).tolist(), {}, ValueError, "inf in row 5, column 1"),
        (X, {"weights": changed(np.ones(10), 7, -1)}, ValueError, "-1.0 for row 7"),
        (X, {"weights": changed(np.ones(10), 2, np.nan)}, ValueError, "nan for row 2"),
        (X, {"weights": np.arange(10) == 3}, ValueError, r"sum\(weights\) is 1.*ddof=0"),
        (X, {"weights": np.zeros(10), "ddof": 0}, ValueError, r"sum\(weights\) is 0"),
        (X[:1], {}, ValueError, "rows is 1.*ddof=1"),
        ([[1, "2"], [3, "4"]], {}, ValueError, "column 1.*text"),
        ([[1, None], [3, 4]], {}, ValueError, "column 1"),
        ([[1, 2], [3]], {}, ValueError, "differ in length"),
        (np.ma.masked_less(X, 0), {}, ValueError, "masked array.*weights"),
        (sparse.eye(3), {"solver": "ascent"}, ValueError, "would hold this sparse matrix dense"),
    ],
)
def test_fit_refuses(implementation, x, options, error, message):
    with pytest.raises(error, match=message):
        jaxpca.fit(x, **options)


def test_a_traced_count_points_to_partial():
    with pytest.raises(TypeError, match=r"n_components.*functools.partial"):
        jax.jit(jaxpca.fit)(X, 2)


def test_a_batch_error_names_the_element():
    with pytest.raises(ValueError, match="NaN in row 2 of batch element 1, column 0"):
        jaxpca.fit_batch(changed([X, X], (1, 2, 0), np.nan))
    with pytest.raises(ValueError, match="-1.* of batch element 1"):
        jaxpca.fit_batch([X, X], weights=[[1] * 10, [-1] * 10])


@pytest.mark.parametrize(
    ("cov", "options", "message"),
    [
        (X, {}, "square"),
        ([[1, np.nan], [0, 1]], {}, "NaN in row 0, column 1"),
        ([[1, 0], [0, -1]], {}, "not positive semidefinite"),
        ([[0, 1], [1, 0]], {}, "not positive semidefinite"),
        (np.eye(2), {"n_samples": 1}, "above ddof"),
        (np.eye(2), {"mean": np.zeros(3)}, "mean must have shape"),
    ],
)
def test_fit_covariance_refuses(cov, options, message):
    with pytest.raises(ValueError, match=message):
        jaxpca.fit_covariance(cov, **options)


def test_a_bad_covariance_on_the_device_is_not_converged():
    indefinite = 1.9 * np.eye(3) - 0.9
    for cov in changed(np.eye(3), (0, 2), np.inf), -np.eye(3), indefinite:
        assert not jaxpca.fit_covariance(jnp.asarray(f32(cov))).info.converged


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("solver", "n", "d"),
    [*((s, 30, 20) for s in SOLVERS), ("auto", 30, 3), ("auto", 12, 40), ("svd", 12, 40)],
)
def test_faults_on_the_device_spoil_only_their_element(solver, n, d):
    x, weights = normal((20, n, d)), np.ones((20, n), np.float32)
    x[1, 2, 0], x[2, 0, 1], x[3] = np.nan, np.inf, x[3] * 1e30
    weights[4, 5], weights[5], weights[6], weights[7, 0] = -1, 0, 1 / n, np.nan
    x, weights = jnp.asarray(x), jnp.asarray(weights)
    with jax.transfer_guard_device_to_host("disallow"):
        model = jaxpca.fit_batch(x, 2, weights=weights, solver=solver)
    bad = element(model, slice(1, 8))
    for field in (
        bad.components,
        bad.explained_variance,
        bad.explained_variance_ratio,
        bad.singular_values,
    ):
        assert np.isnan(field).all()
    assert not bad.info.converged.any()
    for i in (0, 8):
        assert_promise(element(model, i), x[i])


def unreadable(a):
    """A device array with a shape and no values. A transfer guard sees nothing on a CPU."""
    with jax.ensure_compile_time_eval():
        a = jnp.array(a)
    a.delete()
    return a


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: jaxpca.fit(x, 2, weights=w, solver="topk", init=unreadable(X[:2])),
        lambda x, w: jaxpca.fit_batch(x, weights=w, tol=unreadable(1e-3)),
        lambda x, w: jaxpca.fit_covariance(unreadable(X[:3]), n_samples=unreadable(9)),
        lambda x, w: jaxpca.transform(jaxpca.fit(X), x, weights=w),
        lambda x, w: jaxpca.covariance(x, weights=w),
        lambda x, w: jaxpca.maximize_variance(x, weights=w),
        lambda x, w: jaxpca.verify(unreadable(X[:2]), x, weights=w),
        lambda x, w: jaxpca.whitening_matrix(x, weights=w, ridge=unreadable(0.1)),
        lambda x, w: jaxpca.update_moments(jaxpca.init_moments(3), x, weights=w),
    ],
)
def test_nothing_waits_for_the_device(call):
    """The inputs are no tracers, so code that would read them does. The results are."""
    x, weights = unreadable(X), unreadable(np.ones(10))
    assert jax.tree.leaves(jax.eval_shape(lambda: call(x, weights)))
    with pytest.raises(RuntimeError, match="deleted"):
        jax.eval_shape(lambda: call(np.asarray(x), weights))


def test_other_functions_give_nan_for_faults_on_the_device():
    x = jnp.asarray(changed(X, (1, 1), np.inf))
    for result in jaxpca.center(x), jaxpca.covariance(x), jaxpca.covariance(x[:1]):
        assert np.isnan(result).all()
    assert np.isnan(jaxpca.projection_variance(X[0], X, weights=-jnp.ones(10)))


def test_out_of_steps_gives_the_best_answer():
    x = with_spectrum(300, 200, np.linspace(1, 0.5, 200))
    model = jaxpca.fit(x, 3, solver="topk", max_steps=1)
    assert not model.info.converged and model.info.steps == 1 and model.info.residual > 1e-4
    assert (model.explained_variance > 0.9).all()
    np.testing.assert_allclose(
        model.components @ np.asarray(model.components).T, np.eye(3), atol=1e-3
    )


def test_device_arrays_need_no_implicit_transfer():
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        model = jaxpca.fit(x, 1, tol=1e-4)
        reports = jaxpca.verify(model, x), jaxpca.verify(model, x, tol=1e-3)
        moments = jaxpca.update_moments(
            jaxpca.update_moments(jaxpca.init_moments(3), x), x, decay=0.5
        )
        count, white = jaxpca.components_for_variance(model, 0.1), jaxpca.whitening_matrix(x)
        value = jaxpca.lagrangian(model.components, 2.0, x)
    assert all(report.ok for report in reports) and (moments.count, count) == (15, 1)
    np.testing.assert_allclose(white @ np.cov(X.T) @ white, np.eye(3), atol=1e-5)
    np.testing.assert_allclose(value, model.explained_variance[0], rtol=1e-5)
