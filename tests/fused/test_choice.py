"""Which batches are fused, and what `implementation="mosaic"` refuses. No kernel runs."""

import functools
import types

import jax
import numpy as np
import pytest

import jaxpca
from jaxpca._fused import mosaic
from tests.reference import lowered, normal

by_mosaic = functools.partial(jaxpca.fit_batch, implementation="mosaic")


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def new_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_large_batches_of_short_elements_are_fused_everywhere(platform):
    def fused(x, **options):
        return "registers" in str(jaxpca.explain(x, platform=platform, **options))

    assert fused(shaped(200_000, 16, 3)) and fused(shaped(500, 400, 12, 4), implementation="xla")
    assert not fused(shaped(200_000, 16, 3), solver="eigh")
    others = shaped(100, 16, 3), shaped(200_000, 100, 3), shaped(200_000, 8, 5)
    assert not any(map(fused, (*others, shaped(200_000, 16, 3, dtype=np.complex64))))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_fused_batch_exports_with_no_library_call(platform):
    export = jax.export.export(jax.jit(jaxpca.fit_batch), platforms=[platform])
    assert "custom_call" not in export(shaped(1_000_000, 6, 3)).mlir_module()


@pytest.mark.parametrize(("asked", "taken"), [("auto", "xla"), ("xla", "xla"), ("mosaic",) * 2])
def test_mosaic_is_opt_in(new_jax, asked, taken):
    plan = jaxpca.explain(shaped(200_000, 64, 8), platform="gpu", implementation=asked)
    assert plan.implementation == taken


@pytest.mark.parametrize(
    ("x", "options", "reason"),
    [
        (shaped(9, 40, 17), {}, "up to 16 columns, and the data has 17"),
        (shaped(9, 40, 3, dtype=np.complex64), {}, "real float32, and the data is complex64"),
        (shaped(9, 40, 3, dtype=np.float64), {}, "real float32, and the data is float64"),
        (shaped(9, 40, 3), {"solver": "svd"}, "rotations, and solver='svd'"),
    ],
)
def test_a_problem_that_mosaic_does_not_serve(new_jax, x64, x, options, reason):
    with pytest.raises(ValueError, match=f'{reason}.*Use "auto"'):
        lowered(functools.partial(by_mosaic, **options), x, platform="cuda")


@pytest.mark.parametrize("capability", ["7.5", "gfx942", "13.0", None])
def test_a_card_that_would_abort_the_process(new_jax, monkeypatch, capability):
    card = types.SimpleNamespace(compute_capability=capability, device_kind="Some card")
    monkeypatch.setattr(mosaic, "cards", lambda: [card])
    with pytest.raises(ValueError, match="compute capability 8.0.*'Some card'"):
        lowered(by_mosaic, shaped(9, 40, 3), platform="cuda")


def test_an_old_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with pytest.raises(ValueError, match="needs JAX 0.11.2 or newer"):
        lowered(by_mosaic, shaped(9, 40, 3), platform="cuda")


def test_other_platforms_and_exports(new_jax):
    with pytest.raises(ValueError, match="program is for a TPU"):
        lowered(by_mosaic, shaped(9, 40, 3), platform="tpu")
    with pytest.raises(ValueError, match="cannot be exported"):
        jax.export.export(jax.jit(by_mosaic), platforms=["cuda"])(shaped(9, 40, 3))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="for a CPU"):
        jaxpca.fit_covariance(np.eye(3), implementation="mosaic")


def test_an_unknown_implementation():
    with pytest.raises(ValueError, match="'triton'.*'mosaic'"):
        jaxpca.fit(normal((9, 3)), implementation="triton")
