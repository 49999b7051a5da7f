"""The platform's own Hermitian eigensolver. Its error is a few roundings of the largest value."""

from jax import Array, lax

from jaxpca._numerics import adjoint


def eigh(matrix: Array, count: int, by_qr: bool = False) -> tuple[Array, Array]:
    """The `count` largest eigenpairs of `(..., d, d)`, in falling order."""
    method = lax.linalg.EighImplementation.QR if by_qr else None
    columns, values = lax.linalg.eigh(matrix, symmetrize_input=False, implementation=method)
    return values[..., ::-1][..., :count], adjoint(columns)[..., ::-1, :][..., :count, :]
