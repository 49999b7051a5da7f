import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.reference import (
    assert_promise,
    assert_relative,
    axes,
    central,
    centred,
    dataset,
    element,
    f32,
    normal,
    pca,
    with_spectrum,
)

pytestmark = pytest.mark.usefixtures("implementation")


def moments_of(x, **options):
    return jaxpca.update_moments(jaxpca.init_moments(x.shape[1], dtype=x.dtype), x, **options)


def scanned(chunks, **options):
    start = jaxpca.init_moments(chunks.shape[-1])
    return jax.lax.scan(lambda m, x: (jaxpca.update_moments(m, x, **options), None), start, chunks)[
        0
    ]


def test_one_row_at_a_time():
    moments = functools.reduce(
        jaxpca.update_moments, f32(axes(3, 2, 1))[:, None], jaxpca.init_moments(3)
    )
    np.testing.assert_allclose(jaxpca.fit_moments(moments, 2).explained_variance, [3.6, 1.6], 1e-6)


def test_large_counts():
    x = with_spectrum(120_000, 3)
    assert_promise(jaxpca.fit_moments(jaxpca.merge_moments(*map(moments_of, np.split(x, 2)))), x)
    # A heavy start, then rows that float32 cannot add to its count one by one.
    for count in (2**24, 2**31):
        weights = np.r_[np.full(8, count / 8), np.ones(4096)]
        data = np.r_[x[:8], x[8:4104] * 300 + 50]
        start = moments_of(data[:8], weights=weights[:8])
        moments = jax.lax.scan(
            lambda m, a: (jaxpca.update_moments(m, a), None), start, data[8:, None]
        )[0]
        assert float(moments.count) == count + 4096
        assert_promise(jaxpca.fit_moments(moments), data, weights=weights)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_any_chunking_order_and_merge_tree(dtype):
    rng = np.random.default_rng(0)
    for seed in range(12):
        size, offset = 10.0 ** rng.integers(-15, 16), 10.0 ** rng.integers(0, 6)
        x = (with_spectrum(100, 5, dtype=dtype, seed=seed, offset=offset) * size).astype(dtype)
        x = x[np.argsort(x[:, 0].real)]
        weights = f32(rng.uniform(0, 2, 100) * (rng.random(100) < 0.8))
        x[weights == 0] = np.nan
        # Masks make chunks of any length, empty ones too, out of one compiled shape.
        owner = np.searchsorted(np.sort(rng.integers(0, 100, 14)), np.arange(100))
        parts = [moments_of(x, weights=weights * (owner == i)) for i in range(16)]
        parts.append(moments_of(x[:0]))
        while len(parts) > 1:
            parts.append(jaxpca.merge_moments(*(parts.pop(rng.integers(len(parts))) for _ in "ab")))
        options = {"scale": True, "ddof": 0} if seed % 2 else {"center": dtype == np.float32}
        assert_promise(jaxpca.fit_moments(parts[0], **options), x, weights=weights, **options)


def test_error_does_not_grow_over_100000_chunks():
    x = f32(normal((200_000, 3)) * [3, 2, 1] + 1e4 + np.linspace(0, 5, 200_000)[:, None])
    model = jaxpca.fit_moments(scanned(x.reshape(100_000, 2, 3)))
    assert_promise(model, x)
    np.testing.assert_allclose(model.explained_variance, pca(x)[0], rtol=2e-6)


def test_mixed_units():
    x = dataset("breast_cancer")[:560]
    model = jaxpca.fit_moments(scanned(x.reshape(20, 28, 30)))
    np.testing.assert_allclose(model.explained_variance, pca(x)[0], rtol=1e-2)


def test_decay_under_vmap():
    x, decays = with_spectrum(60, 3), f32([0, 0.7, 1])
    fit = jax.vmap(
        lambda decay: jaxpca.fit_moments(scanned(x.reshape(6, 10, 3), decay=decay), ddof=0)
    )
    models = fit(decays)
    for i, decay in enumerate(decays):
        assert_promise(
            element(models, i), x, weights=np.repeat(decay ** np.arange(5, -1, -1), 10), ddof=0
        )


def test_faults():
    x, empty = dataset("iris"), jaxpca.init_moments(4)
    spoiled = jaxpca.update_moments(moments_of(x), jnp.asarray(x).at[3, 3].set(np.nan))
    for moments in empty, jaxpca.update_moments(spoiled, x), moments_of(x, weights=-jnp.ones(150)):
        model = jaxpca.fit_moments(moments)
        assert np.isnan(model.components).all() and not model.info.converged
    with pytest.raises(ValueError, match="3 columns.*4 features"):
        jaxpca.update_moments(empty, x[:, :3])
    with pytest.raises(ValueError, match="4 and 3 features"):
        jaxpca.merge_moments(empty, jaxpca.init_moments(3))
    with pytest.raises(ValueError, match="decay"):
        jaxpca.update_moments(empty, x, decay=1.5)
    with pytest.raises(TypeError, match="complex"):
        jaxpca.update_moments(empty, x * 1j)
    with pytest.raises(TypeError, match="init_moments"):
        jaxpca.fit_moments(x)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "options"), [("float64", {}), ("complex128", {"center": False, "ddof": 0})]
)
def test_moments_in_place_of_rows(x64, dtype, options):
    x, direction = normal((2, 30, 4), dtype) + 1

    def matrices(data):
        return (
            jaxpca.covariance(data, **options),
            jaxpca.projector(data, 2, **options),
            jaxpca.whitening_matrix(data, ridge=0.1, **options),
        )

    def exact(t):
        y = centred(x + t * direction, **options)[0]
        values, columns = np.linalg.eigh(cov := y.T @ y.conj())
        rows = columns.T.conj()
        return cov, columns[:, 2:] @ rows[2:], columns / np.sqrt(values + 0.1) @ rows

    def path(t):
        empty = jaxpca.init_moments(4, dtype=dtype)
        return matrices(jaxpca.update_moments(empty, x + t * direction))

    found = jax.jit(lambda: jax.jvp(path, (0.0,), (1.0,)))()
    jax.tree.map(lambda a, b: assert_relative(a, b, 1e-7), found, (exact(0), central(exact)))


def test_moments_take_no_weights_and_need_rows():
    empty = jaxpca.init_moments(4)
    for function in (
        jaxpca.covariance,
        jaxpca.whitening_matrix,
        lambda *a, **k: jaxpca.projector(*a, 1, **k),
    ):
        assert np.isnan(function(empty)).all()
        with pytest.raises(ValueError, match="no rows to weigh"):
            function(empty, weights=np.ones(3))
