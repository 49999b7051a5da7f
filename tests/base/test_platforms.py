"""What the CPU cannot show by running: the precision of products on other platforms."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.reference import SOLVERS, lowered, normal


def moments(x):
    return jaxpca.update_moments(jaxpca.init_moments(x.shape[1]), x)


def model(x):
    return jaxpca.fit_covariance(jaxpca.covariance(x), 2, mean=x[0])


TALL, WIDE = (900, 40), (40, 900)
CALLS = {
    **{f"fit {s}": (lambda x, s=s: jaxpca.fit(x, 2, solver=s, scale=True), TALL) for s in SOLVERS},
    **{f"fit wide {s}": (lambda x, s=s: jaxpca.fit(x, 2, solver=s), WIDE) for s in ("auto", "svd")},
    "fit large": (lambda x: jaxpca.fit(x, 2, weights=x[:, 0]), (50_000, 3000)),
    "fit_batch tiny": (lambda x: jaxpca.fit_batch(x, 2), (5000, 16, 3)),
    "fit_batch": (lambda x: jaxpca.fit_batch(x, 2), (5000, 30, 6)),
    "center": (jaxpca.center, TALL),
    "covariance fit_covariance transform inverse_transform components_for_variance": (
        lambda x: (
            jaxpca.inverse_transform(m := model(x), jaxpca.transform(m, x, whiten=True)),
            jaxpca.components_for_variance(m, 0.5),
        ),
        TALL,
    ),
    "projection_variance reconstruction_error lagrangian": (
        lambda x: jaxpca.reconstruction_error(x[:2], x) + jaxpca.lagrangian(x[:2], x[0, :2], x),
        TALL,
    ),
    "truncate summary hotelling_t2 q_residual noise_variance log_likelihood": (
        lambda x: (
            jaxpca.summary(jaxpca.truncate(m := model(x), 1)),
            jaxpca.hotelling_t2(m, x) + jaxpca.q_residual(m, x),
            jaxpca.log_likelihood(m, x, jaxpca.noise_variance(m, x)),
        ),
        TALL,
    ),
    "fit_missing impute": (lambda x: jaxpca.impute(jaxpca.fit_missing(x, 2), x), TALL),
    "eigenpairs": (lambda a: jaxpca.eigenpairs(a, 2, solver="topk"), (100, 100)),
    "eigenpairs function": (
        lambda a: jaxpca.eigenpairs(lambda v: a @ v, 2, like=a[0], which="magnitude"),
        (100, 100),
    ),
    "fit_groups principal_angles align": (
        lambda x: (
            m := jaxpca.fit_groups(x, np.arange(len(x)) % 3, 2),
            jaxpca.principal_angles(m, x[:2]),
            jaxpca.whitening_matrix(jaxpca.align(m, x[:2])),
        ),
        TALL,
    ),
    "fit_kernel": (lambda a: jaxpca.transform(jaxpca.fit_kernel(a, 2, weights=a[0]), a), (40, 40)),
    "maximize_variance": (lambda x: jaxpca.maximize_variance(x, 2), TALL),
    "maximize_variance wide": (lambda x: jaxpca.maximize_variance(x, 2), WIDE),
    "power_step": (lambda x: jaxpca.power_step(x[:2], x), TALL),
    "ascent_step": (lambda x: jaxpca.ascent_step(x[:2], x, 0.5), TALL),
    "verify": (lambda x: jaxpca.verify(x[:2], x), TALL),
    "verify large": (lambda x: jaxpca.verify(x[:2], x), (5000, 5000)),
    "projector": (lambda x: jaxpca.projector(x, 2), TALL),
    "whitening_matrix": (jaxpca.whitening_matrix, TALL),
    "matrix_function": (lambda a: jaxpca.matrix_function(jnp.exp, a), (40, 40)),
    "sketch": (lambda x: jaxpca.update_moments(jaxpca.init_moments(900, rank=4), x), WIDE),
    "init_moments update_moments merge_moments psum_moments fit_moments": (
        jax.vmap(
            lambda x: jaxpca.fit_moments(
                jaxpca.psum_moments(jaxpca.merge_moments(m := moments(x), m), "i"), 2
            ),
            axis_name="i",
        ),
        (2, *TALL),
    ),
}


def faults(text):
    products = [line for line in text.splitlines() if re.search("dot_general|convolution", line)]
    return [line for line in products if "[HIGHEST, HIGHEST]" not in line] + re.findall(
        "callback", text
    )


def test_every_array_function_is_covered():
    functions = {name for name in jaxpca.__all__ if inspect.isfunction(getattr(jaxpca, name))}
    assert functions - set(" ".join(CALLS).split()) == {"explain", "fit_stream", "load", "save"}


def test_the_check_sees_a_plain_product():
    assert faults(lowered(lambda x: x @ x, np.eye(3), platform="cuda"))


@pytest.mark.sampled
@pytest.mark.parametrize("name", CALLS)
def test_full_precision_and_no_callback(name):
    function, shape = CALLS[name]

    def loss(x):
        result = function(x)
        leaves = [a for a in jax.tree.leaves(result) if jnp.issubdtype(a.dtype, jnp.floating)]
        return sum(a.sum() for a in leaves), result

    # The gradient may take another route than the value, so the program holds both.
    both = jax.jit(lambda x: (function(x), jax.grad(loss, has_aux=True)(x)))
    traced = both.trace(jax.ShapeDtypeStruct(shape, np.float32))
    for platform in ("cuda", "tpu"):
        assert not faults(traced.lower(lowering_platforms=(platform,)).as_text())


def test_one_export_serves_every_platform():
    x = normal((2000, 30, 3))
    fit = jax.jit(lambda x: jaxpca.fit_batch(x).explained_variance)
    exported = jax.export.export(fit, platforms=("cpu", "cuda", "tpu"))(x)
    expected = np.linalg.eigvalsh([np.cov(a.T) for a in x[:9]])[:, ::-1]
    np.testing.assert_allclose(exported.call(x)[:9], expected, rtol=1e-4)


def test_a_tpu_compiles_no_large_eigh_for_a_small_k():
    x = jax.ShapeDtypeStruct((60_000, 784), np.float32)
    calls = re.findall(
        r"custom_call @(?:Eigh|Qr).*", lowered(lambda x: jaxpca.fit(x, 10), x, platform="tpu")
    )
    assert calls and not any("784" in call for call in calls)
