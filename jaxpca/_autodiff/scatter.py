"""The derivative of means and covariances: tuned kernels for values, plain JAX for tangents."""

import functools

import jax
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxpca._base.batches import each_element
from jaxpca._base.control import vary_like
from jaxpca._base.floats import standard_promotion
from jaxpca._base.numerics import divide
from jaxpca._data.dense import RowSource
from jaxpca._data.plain import deviations
from jaxpca._data.problem import Scatter
from jaxpca._engine.run import measure_scatter


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def scatter_of(rows: RowSource, center: bool) -> Scatter:
    """The scatter of a batch, with the elements first. `shift` and `unit` count as constants."""
    return measure_scatter(rows, center)


@scatter_of.defjvp
@standard_promotion()
def _scatter_jvp(center: bool, primals: tuple, tangents: tuple) -> tuple[Scatter, Scatter]:
    def element(rows: RowSource, change: RowSource, shift: Array, unit: Array) -> tuple:
        def observe(rows: RowSource) -> tuple[Array, Array, Array]:
            data = deviations(rows, center, shift, unit)
            return data.n_samples, data.offset * unit, divide(data.scatter(), data.n_samples)

        return jax.jvp(observe, (rows,), (change,))[1]

    answer = scatter_of(primals[0], center)
    constants = lax.stop_gradient((answer.shift, answer.unit))
    count, offset, matrix = each_element(element, primals[0], tangents[0], *constants)
    tangent = zero_from_primal(answer)._replace(n_samples=count, offset=offset, matrix=matrix)
    return answer, vary_like(tangent, answer)
