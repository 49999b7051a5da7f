"""Faults that would show only on a GPU or TPU, pinned by what is lowered or by their CPU twins."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from sklearn import decomposition

import jaxpca
from jaxpca.sklearn import PCA
from tests.plans import (
    MATRIX_FREE,
    as_for_an_accelerator,
    force_platform,
    in_small_parcels,
    tuned,
    with_library_batches_of,
)
from tests.reference import (
    arrays_sent,
    assert_promise,
    assert_relative,
    dataset,
    element,
    f32,
    lowered,
    normal,
    pca,
    with_spectrum,
)


def library_calls(function, *shape, platform="cuda"):
    text = lowered(function, jax.ShapeDtypeStruct(shape, np.float32), platform=platform)
    return "\n".join(re.findall(r"custom_call @(?:cu|hip)solver.*", text))


def as_lowered_for_a_gpu():
    """Take the branches that any platform but a CPU gets."""
    return mock.patch.object(jax.lax, "platform_dependent", lambda *a, cpu, default: default(*a))


@pytest.mark.skipif(jax.device_count() < 4, reason="Needs four devices.")
def test_each_shard_of_a_large_batch_goes_to_the_library_in_tiles():
    x, mesh = normal((200, 12, 6)), jax.make_mesh((4,), ("elements",))
    with as_lowered_for_a_gpu(), with_library_batches_of(1):
        held = jax.device_put(x, jax.NamedSharding(mesh, jax.P("elements")))
        models = jaxpca.fit_batch(held, 2, solver="eigh")
    for i in 0, 49, 50, 199:
        assert_promise(element(models, i), x[i])


def test_no_library_call_gets_more_matrices_than_a_grid_holds():
    def certified(x):
        return jax.vmap(jaxpca.verify)(jaxpca.fit_batch(x, solver="eigh"), x).certified

    batches = re.findall(r"tensor<(\d+)x\d+x\d+xf32>", library_calls(certified, 70_000, 30, 20))
    assert 0 < max(map(int, batches)) <= 2**15


@tuned(**MATRIX_FREE)
def test_sparse_products_by_sorted_sums():
    rng = np.random.default_rng(0)
    x = f32(rng.poisson(0.6, (300, 120)) * (rng.random(120) < 0.9) * np.linspace(2, 0.1, 120) ** 8)
    x[::7] = 0
    held = BCOO.fromdense(x, nse=np.count_nonzero(x) + 300)

    def top(values):
        return jaxpca.fit(BCOO((values, held.indices), shape=x.shape), 2, solver="topk")

    text = lowered(top, held.data, platform="cuda")
    assert "indices_are_sorted = true" in text and "cusparse" not in text
    with as_lowered_for_a_gpu():
        model, change = jax.jit(lambda values: jax.jvp(top, (values,), (values,)))(held.data)
    assert_promise(model, x)
    assert_relative(change.explained_variance, 2 * pca(x, 2)[0], 1e-4)


def test_large_scores_of_host_rows_stay_on_the_device():
    x = with_spectrum(5001, 9)
    model = jaxpca.fit(x, 3)
    with as_for_an_accelerator(), in_small_parcels(), arrays_sent() as sent:
        scores = jaxpca.transform(model, x.reshape(3, -1, 9))
    assert {a.shape for a in sent} == {(1024, 9)}
    assert_relative(scores, np.asarray(jaxpca.transform(model, x)).reshape(3, -1, 3), 1e-5)


def test_a_stream_adds_its_products_on_the_device():
    x = with_spectrum(2000, 9)
    with as_for_an_accelerator(), arrays_sent() as sent:
        model = jaxpca.fit_stream(x, 3, chunk_rows=256)
    assert sum(a.size for a in sent if np.shape(a) == (256, 9)) >= x.size
    assert_promise(model, x)


def test_fit_missing_makes_no_basis_of_all_columns():
    def fit(x):
        return jaxpca.fit_missing(x, 4)

    for calls in library_calls(fit, 500, 300), library_calls(jax.vmap(fit), 3, 500, 300):
        assert "gesvd" in calls and not re.search("gesvdj.*300", calls)


def test_a_wide_batch_makes_no_call_for_each_element():
    calls = library_calls(jaxpca.fit_batch, 4000, 20, 200)
    assert "syevd" in calls and not re.search("orgqr|geqrf", calls)


@pytest.mark.sampled
@pytest.mark.parametrize(("d", "k"), [(5, 5), (8, 4), (16, 4)])
def test_the_unrolled_kernels_of_a_gpu(d, k):
    x = normal((1024, 40, d)) * f32(np.linspace(2, 1, d)) + 3
    x[1], x[2] = with_spectrum(40, d, [1]), with_spectrum(40, d, np.ones(d))
    with force_platform("gpu"), tuned(unblocked_bytes=0):
        assert jaxpca.explain(x, k).solver == "tridiagonal"
        models = jax.device_get(jaxpca.fit_batch(x, k))
    for i in range(40):
        assert_promise(element(models, i), x[i])
    assert np.mean(models.info.steps == 0) > 0.95  # or the fallback has done the work


def test_the_estimator_of_float32_sends_no_float64_and_passes_a_transfer_guard():
    x = dataset("wine")
    with as_for_an_accelerator(), jax.transfer_guard("disallow"), arrays_sent() as sent:
        estimator = PCA(3).fit(x).partial_fit(x)
        scores, score = PCA(3).fit_transform(x), PCA(3).fit(x).score(x)
        assert estimator.inverse_transform(scores).shape == x.shape
    assert sent and not any(getattr(a, "dtype", None) == np.float64 for a in sent)
    assert_relative(score, decomposition.PCA(3).fit(x.astype(float)).score(x.astype(float)), 1e-5)


def test_the_default_device_and_not_the_default_backend_chooses_the_cpus_ways():
    x = with_spectrum(1031, 9)
    model = jaxpca.fit(x, 3)
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        jax.default_device(jax.devices("cpu")[0]),
        tuned(unblocked_bytes=0, block_bytes=1024),
    ):
        assert "while" in lowered(jaxpca.transform, model, jnp.asarray(x))
