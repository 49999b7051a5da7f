import dataclasses
import importlib
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import jaxpca
import jaxpca.flax
from tests.reference import ROOT, dataset

X = dataset("iris")
PUBLIC = [getattr(jaxpca, name) for name in jaxpca.__all__]
RESULTS = [cls for cls in PUBLIC if dataclasses.is_dataclass(cls)]
STATIC = {"ddof": 0.5, "centered": False, "route": "gram", "reasons": ("wide", "small")}


def made_up(cls, seed=0):
    """Seed 0 has the default static fields, and any other has different ones."""
    rng, nested, values = np.random.default_rng(seed), {"info": "Info", "history": "History"}, {}
    for field in dataclasses.fields(cls):
        if field.name in nested:
            values[field.name] = made_up(getattr(jaxpca, nested[field.name]), seed)
        elif not field.metadata.get("static"):
            values[field.name] = rng.normal(size=3).astype(np.float32)
        elif seed and field.name in STATIC:
            values[field.name] = STATIC[field.name]
    return cls(**values)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def restored(target, value):
    return serialization.from_bytes(target, serialization.to_bytes(value))


@pytest.mark.parametrize("cls", RESULTS)
def test_every_result_makes_the_round_trip(cls):
    target, result = made_up(cls), made_up(cls, seed=1)
    state = serialization.to_state_dict(result)
    assert list(state) == [field.name for field in dataclasses.fields(cls)]
    assert_same(serialization.from_state_dict(target, state), result)
    assert_same(restored({"a": [target]}, {"a": [result]}), {"a": [result]})


def test_a_model_in_a_train_state():
    class State(TrainState):
        pca: jaxpca.PCAResult

    model = jaxpca.fit(X, 2)
    state = State.create(apply_fn=None, params={"w": X[0]}, tx=optax.sgd(0.1), pca=model)
    back = restored(jax.eval_shape(lambda: state), state)
    assert_same(back, state)
    np.testing.assert_array_equal(jaxpca.transform(back.pca, X), jaxpca.transform(model, X))


def test_optional_fields_come_from_the_state():
    full = made_up(jaxpca.AscentResult)
    bare = dataclasses.replace(full, history=None, scale=None)
    for target in full, bare:
        assert_same(restored(target, full), full)
        assert_same(restored(target, bare), bare)


def test_states_of_earlier_releases_lack_the_later_fields():
    for cls, name, value in (
        (jaxpca.PCAResult, "allows_missing", False),
        (jaxpca.PCAResult, "feature_names", None),
        (jaxpca.PCAResult, "mean_remainder", None),
        (jaxpca.Verification, "component_angles", None),
    ):
        state = serialization.to_state_dict(made_up(cls, 1))
        del state[name]
        assert getattr(serialization.from_state_dict(made_up(cls), state), name) is value


def test_static_fields_that_a_checkpoint_made_arrays_are_hashable_again():
    state = jax.tree.map(np.asarray, serialization.to_state_dict(made_up(jaxpca.PCAResult, 1)))
    model = serialization.from_state_dict(made_up(jaxpca.PCAResult), state)
    assert {model.ddof, model.centered} == {0.5, False}


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"converged": 1, "steps": 1}, r"missing keys \['residual'\]\."),
        ({"converged": 1, "steps": 1, "residual": 1, "x": 1}, r"unknown keys \['x'\]"),
        (None, "expected a dict, got NoneType"),
    ],
)
def test_a_wrong_state_is_refused(info, message):
    target = {"pca": made_up(jaxpca.PCAResult)}
    state = serialization.to_state_dict(target)
    state["pca"]["info"] = info
    with pytest.raises(ValueError, match=f"pca/info is no Info: {message}"):
        serialization.from_state_dict(target, state)


def test_registering_twice_is_harmless():
    importlib.reload(jaxpca.flax)
    assert_same(restored(made_up(jaxpca.Info), made_up(jaxpca.Info, 1)), made_up(jaxpca.Info, 1))


def test_jaxpca_does_not_import_flax_and_names_the_extra():
    script = """
import sys, jaxpca
assert "flax" not in sys.modules
sys.modules["flax"] = None
try:
    import jaxpca.flax
except ImportError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "jaxpca[flax]" in output
