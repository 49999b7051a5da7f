"""The platform's own Hermitian eigensolver. Its error is a few roundings of the largest value."""

import jax.numpy as jnp
from jax import Array

from jaxpca._numerics import adjoint


def eigh(matrix: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest eigenpairs of `(..., d, d)`, in falling order."""
    values, columns = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return values[..., ::-1][..., :count], adjoint(columns)[..., ::-1, :][..., :count, :]
