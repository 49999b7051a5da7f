import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpca
from tests.reference import compilations, lowered, normal, with_spectrum


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "k", "route", "solver"),
    [
        ((150, 4), 2, "covariance", "eigh"),
        ((512, 32_768), 100, "gram", "eigh"),
        ((60_000, 784), 50, "covariance", "topk"),
        ((8192, 4000), 16, "matrix-free", "topk"),
        ((200_000, 16, 3), 3, "covariance", "jacobi"),
        ((100, 200, 64, 8), 4, "covariance", "tridiagonal"),
    ],
)
def test_it_tells_the_plan_that_is_lowered(shape, k, route, solver):
    plan = jaxpca.explain(shaped(*shape), k, platform="cpu")
    assert (plan.route, plan.solver, plan.implementation) == (route, solver, "xla")
    text = lowered(lambda x: jaxpca.fit_batch(x, k), shaped(*shape), platform="cpu")
    side = min(shape[-2:])
    calls = [line for line in text.splitlines() if "custom_call @lapack" in line]
    solves_whole = any("syev" in call and f"{side}x{side}xf32" in call for call in calls)
    assert solves_whole == ("eigh" in f"{plan.solver} {plan.repair}")
    assert bool(calls) == (solver in ("eigh", "topk"))


def test_any_form_of_data_gives_one_plan_and_compiles_nothing():
    x = normal((41, 23))
    forms = x, x.astype(float), x.astype(int), x.tolist(), pd.DataFrame(x), jnp.asarray(x)
    with compilations() as events:
        plans = [jaxpca.explain(form, 2, weights=x[:, 0], init=x[:2]) for form in forms]
        jax.eval_shape(lambda x: plans.append(jaxpca.explain(x, 2)), x)
        assert not events
    on_host, on_device = (repr(jaxpca.explain(form, 2)) for form in (x, shaped(41, 23)))
    assert [repr(plan) for plan in plans] == [on_host] * 5 + [on_device] * 2


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "options", "implementation", "solver"),
    [
        ((250, 5000), {}, "numpy", "eigh"),
        ((700, 5000), {}, "numpy", "topk"),
        ((250, 5000), {"implementation": "xla"}, "xla", "eigh"),
        ((250, 5000), {"solver": "topk"}, "xla", "topk"),
        ((90, 11), {"weights": "on the device"}, "xla", "eigh"),
    ],
)
def test_it_names_what_numpy_data_really_takes(shape, options, implementation, solver):
    x = with_spectrum(*shape)
    options = {"weights": jnp.ones(len(x))} if "weights" in options else options
    plan = jaxpca.explain(x, 4, **options)
    assert (plan.implementation, plan.solver) == (implementation, solver)
    with compilations() as events:
        model = jaxpca.fit(x, 4, **options)
    assert bool(events) == (implementation == "xla")
    assert bool(model.info.steps) == (solver == "topk")
    assert jaxpca.explain(x, 4, platform="gpu", **options).implementation == "xla"


def test_the_platform_need_not_be_present():
    plans = [jaxpca.explain(shaped(60_000, 784), 10, platform=p) for p in ("cuda", "gpu", "tpu")]
    assert [plan.solver for plan in plans] == ["eigh", "eigh", "topk"]


def test_it_says_why_a_solver_is_replaced():
    plan, usual = (jaxpca.explain(shaped(150, 4), 2, solver=name) for name in ("topk", "eigh"))
    assert plan.solver == "eigh" and set(plan.reasons) - set(usual.reasons)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (shaped(5), {}, r"\(5,\)"),
        (shaped(9, 3), {"n_components": 4}, "between 1 and .* 3, got 4"),
        (shaped(9, 3), {"platform": "metal"}, "'metal'.*'tpu'"),
        (shaped(9, 3), {"solver": "arpack"}, "'arpack'.*'topk'"),
    ],
)
def test_it_refuses(x, options, message):
    with pytest.raises(ValueError, match=message):
        jaxpca.explain(x, **options)
