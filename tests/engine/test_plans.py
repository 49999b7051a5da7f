"""The plans of large data on every platform, run on whichever device there is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.plans import assert_plan, force_platform, tuned
from tests.reference import (
    assert_promise,
    assert_relative,
    awkward,
    central,
    dataset,
    element,
    lowered,
    normal,
    pca,
    precision_for,
    with_spectrum,
)


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def platform(request):
    """Thresholds so low that small data meets every loop, with sizes that divide into none."""
    if jax.default_backend() == "tpu" and request.param != "tpu":
        pytest.skip("A TPU lacks routines that the other plans call.")
    sizes = {"block_bytes": 30_000, "unblocked_bytes": 0, "tile_bytes": 25_000, "max_tile": 37}
    with (
        force_platform(request.param),
        tuned(**sizes, topk_from=48, topk_share=0.2, matrix_free_from=5),
    ):
        yield request.param


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "asked", "route", "on_a_cpu", "elsewhere"),
    [
        ((4099, 13), "auto", "covariance", "eigh", "eigh"),
        ((1031, 67), "auto", "covariance", "topk", "topk"),
        ((523, 131), "auto", "matrix-free", "topk", "topk"),
        ((37, 2053), "auto", "gram", "eigh", "eigh"),
        ((1033, 11), "svd", "factor", "svd", "svd"),
        ((211, 17, 3), "auto", "covariance", "jacobi", "jacobi"),
        ((101, 23, 7), "auto", "covariance", "tridiagonal", "eigh"),
        ((43, 29, 14), "auto", "covariance", "tridiagonal", "eigh"),
        ((19, 71, 35), "auto", "covariance", "tridiagonal", "eigh"),
    ],
)
def test_every_platforms_plans(platform, shape, asked, route, on_a_cpu, elsewhere):
    assert_plan(shape, 3, on_a_cpu if platform == "cpu" else elsewhere, route, asked)
    x, weights = awkward(shape)
    model = jaxpca.fit_batch(x, 3, weights=weights, solver=asked)
    for i in np.ndindex(shape[:-2]):
        assert_promise(element(model, i), x[i], weights=weights[i])


def test_a_gpus_large_batches():
    x = normal((1030, 20, 7))
    x[5] = with_spectrum(20, 7, [2, 1])
    with force_platform("gpu"), tuned(unblocked_bytes=0):
        assert_plan(x.shape, 3, "tridiagonal", "covariance")
        model = jaxpca.fit_batch(x, 3)
    for i in (0, 5, 1029):
        assert_promise(element(model, i), x[i])
    assert model.explained_variance[5, 2] == 0


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((523, 131), np.float64), ((37, 305), np.complex64), ((41, 23, 7), np.complex128)],
)
def test_other_dtypes_with_low_rank(platform, shape, dtype):
    if platform == "tpu" and np.finfo(dtype).bits == 64:
        pytest.skip("A TPU refuses 64 bits.")
    x = normal(shape, dtype)
    last = (-1,) * (len(shape) - 2)
    x[last] = with_spectrum(*shape[-2:], [2, 1], dtype)
    with precision_for(dtype):
        model = jax.device_get(jaxpca.fit_batch(x, 3))
    for i in np.ndindex(shape[:-2]):
        assert_promise(element(model, i), x[i])
    assert model.explained_variance[last][2] == 0


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "solver"), [((523, 131), "topk"), ((21, 305), "auto"), ((41, 23, 7), "auto")]
)
def test_gradients(platform, shape, solver):
    """Through `vmap` for the batch, and against differences of NumPy's answer."""
    elements = int(np.prod(shape[:-2]))
    x = np.stack([with_spectrum(*shape[-2:], seed=seed) for seed in range(elements)])
    ramp, direction = np.linspace(-1, 2, shape[-1]), normal(x.shape, float)

    def loss(values, components):
        return (components**2 * ramp).sum() + (values**2).sum()

    def ours(x):
        model = jaxpca.fit(x, 2, solver=solver)
        return loss(model.explained_variance, model.components)

    gradients = jax.jit(jax.vmap(jax.grad(ours)))(jnp.asarray(x))
    slopes = central(lambda s: np.array([loss(*pca(a, 2)) for a in x + s * direction]))
    assert_relative((np.asarray(gradients) * direction).sum((1, 2)), slopes, 1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_mixed_units_in_accelerator_plans(platform):
    x = np.stack([dataset("breast_cancer"), dataset("breast_cancer")[:, ::-1]])
    with force_platform(platform):
        for values in jaxpca.fit(x[0]).explained_variance, *jaxpca.fit_batch(x).explained_variance:
            np.testing.assert_allclose(values, pca(x[0])[0], rtol=1e-2)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "platform"),
    [
        ((5003, 250), "cpu"),
        ((1031, 121), "cpu"),
        ((210, 5003), "cpu"),
        ((40_003, 130), "gpu"),
        ((130, 40_003), "gpu"),
    ],
)
def test_panels(shape, platform):
    x = with_spectrum(*shape, offset=30)
    with force_platform(platform), tuned(unblocked_bytes=0):
        assert_promise(jaxpca.fit(x, 30), x)


def test_split_precision_products():
    x = with_spectrum(12_001, 192, offset=30)
    with force_platform("gpu"), tuned(block_bytes=2**23):
        assert "bf16" in lowered(jaxpca.covariance, x, platform="cuda")
        assert_promise(jaxpca.fit(x, 30), x)
