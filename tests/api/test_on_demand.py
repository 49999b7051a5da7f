"""Outside `jit` on a CPU, deflation is compiled only once some data needs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.reference import assert_promise, compilations, element, f32, normal, pca

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Others compile it at once.")


@pytest.mark.parametrize("shape", [(53, 7), (11, 47), (17, 29, 5)])
def test_untidy_data_compiles_the_second_program_and_then_shares_it(shape):
    tidy = normal(shape)
    untidy = tidy * f32(np.r_[1e6, np.ones(shape[-1] - 1)])
    untidy[..., 1] = untidy[..., 0]
    counts = []
    for x in tidy, 2 * tidy, untidy, 2 * untidy, tidy:
        placed = jnp.asarray(x)
        with compilations() as events:
            models = jaxpca.fit_batch(placed, 3)
        counts.append(len(events))
        last = (-1,) * (len(shape) - 2)
        model = element(models, last)
        assert_promise(model, x[last])
        np.testing.assert_allclose(model.explained_variance, pca(x[last], 3)[0], rtol=1e-3)
    assert counts == [1, 0, 1, 0, 0]
