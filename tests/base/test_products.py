"""Products that are cut into strips and lanes, against float64."""

import jax
import numpy as np
import pytest

import jaxpca
from jaxpca._base.numerics import sum_of_outer
from tests.plans import tuned
from tests.reference import assert_promise, assert_relative, normal, wide_dtype, with_spectrum


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("length", [3, 4 * 7, 8 * 7, 12 * 7 + 5, 64 * 7])
def test_any_number_of_strips(length, dtype):
    a, b = normal((2, length, 9), dtype), normal((2, length, 10), dtype, seed=1)
    found = jax.jit(lambda a, b: sum_of_outer(a, b, strip=7))(a, b)
    assert_relative(found, wide_dtype(a).mT.conj() @ wide_dtype(b), 1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(9001, 24), (24, 9001), (2100, 300), (300, 2100)])
def test_blocks_in_lanes_and_in_two_panels(shape):
    x = with_spectrum(*shape) + np.float32(3)
    with tuned(unblocked_bytes=0, block_bytes=2**18):
        assert_promise(jax.jit(lambda x: jaxpca.fit(x, 3, solver="eigh"))(x), x)
