from unittest import mock

import jax
import numpy as np
from scipy import sparse

from jaxpca._base.sparse import from_coordinates


def test_a_dense_block_of_sparse_data_takes_few_turns():
    x = sparse.random_array((4000, 200), density=0.5, format="coo", dtype="f4", rng=0)
    matrix, turns = from_coordinates(*x.coords, x.data, *x.shape), []

    def counted(unfinished, step, state):
        while unfinished(state):
            state = step(state)
            turns.append(1)
        return state

    with mock.patch.object(jax.lax, "while_loop", counted):
        np.testing.assert_array_equal(matrix.block(1000, 2000, 0), x.toarray()[1000:3000])
    assert 0 < len(turns) <= 3
