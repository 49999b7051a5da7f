"""The leading eigenpairs by gradient ascent, each orthogonally to those before it.

As in any solver, a gradient errs by a few ε of the largest variance. The engine's later rounds
climb again to the components that are too small for that.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.batches import each_element
from jaxpca._base.control import scan
from jaxpca._base.directions import outside, random_rows, unit_rows
from jaxpca._base.floats import epsilon, power_of_two
from jaxpca._base.numerics import abs2, divide, matmul, norms
from jaxpca._data.problem import Start
from jaxpca._solvers import sphere
from jaxpca._solvers.solver import Dense, Factored, Solver, Spectrum

MAX_STEPS = 5000
# The length of the random direction added to a given start. It must be large enough that a missed
# direction, which gets about 1/√d of it, keeps the residual above the tolerance.
_JOLT = 0.5
# A residual of this share of its own variance shows that a component is within 1% of the top.
_RESOLVED = 1e-4
Form = Dense | Factored


def _variance(operator: Form, u: Array) -> Array:
    """`u S uᴴ`, for one element."""
    if isinstance(operator, Factored):
        return abs2(matmul(operator.factor, u.conj())).sum()
    return (matmul(u, operator.matrix) * u.conj()).real.sum()


@dataclasses.dataclass(frozen=True)
class Ascent(Solver):
    name = "ascent"
    iterative = True
    measures_residual = True
    least_share = 0.02  # so that each gradient can become small beside its own variance
    method: str = "conjugate"
    max_steps: int = MAX_STEPS  # for each component
    record: bool = False

    def calls_library(self, size: int) -> bool:
        return False

    def __call__(self, operator: Form, count: int, start: Start) -> Spectrum:
        element = functools.partial(self._element, count)
        batch = batch_last.to_first((operator, abs(operator.diagonal)))
        pairs = batch_last.from_first(each_element(element, *batch, start))
        # Rounding may have put the components of a tie in the wrong order.
        values, vectors = batch_last.falling(pairs.values, pairs.vectors, count)
        return pairs._replace(values=values, vectors=vectors)

    def _element(self, k: int, operator: Form, variances: Array, start: Start) -> Spectrum:
        dtype, real = operator[0].dtype, variances.dtype
        default = jnp.asarray(1e-5 if real == jnp.float32 else 1e-10, real)
        tol = default if start.tol is None else start.tol
        starts = random_rows(start.seed, 0, (k, len(variances)), dtype)
        if start.init is not None:
            starts = unit_rows(start.init) + _JOLT * unit_rows(starts)
        # It climbs in units that bring the total variance near 1.
        unit = power_of_two(jnp.sqrt(variances.sum()))
        square, total = unit * unit, variances.sum() / unit / unit
        noise = 0 if start.noise is None else start.noise / square
        # The errors of earlier components add to the residual of each later one.
        share = tol / math.sqrt(k + 1)

        def component(found: tuple[Array, Array], index: Array) -> tuple[tuple, sphere.Climb]:
            values, vectors = found
            rounding = jnp.minimum(4 * epsilon(real), share) * values.max()
            rounding = jnp.where(total > noise, rounding, jnp.inf)  # noise is not climbed
            origin = sphere.retract(starts[index], vectors)
            floor = jnp.minimum(_variance(operator, origin / unit), 0)

            def objective(u: Array) -> Array:
                """The earlier components lie no higher than the start, or it would climb back."""
                free = outside(u[None], vectors)[0]
                return _variance(operator, free / unit) + floor * abs2(u - free).sum()

            def goal(point: sphere.Point) -> Array:
                return jnp.maximum(share * abs(point.value), rounding)

            step = functools.partial(sphere.conjugate_step, objective)
            if self.method == "gradient":
                rest = jnp.maximum(total - values.sum(), rounding)
                size = None if start.step_size is None else divide(start.step_size, rest)
                step = functools.partial(sphere.steepest_step, objective, size=size)
            first = sphere.visit(objective, origin)
            end = sphere.climb_from(first, step, goal, self.max_steps, self.record)
            u, value = sphere.retract(end.point.u, vectors), end.point.value
            return (values.at[index].set(value), vectors.at[index].set(u)), end

        nothing = jnp.zeros(k, real), jnp.zeros_like(starts)
        (values, vectors), ends = scan(component, nothing, jnp.arange(k))
        top = values.max()
        products = jax.vmap(jax.grad(lambda u: _variance(operator, u / unit)))(vectors).conj() / 2
        residual = divide(norms(products - values[:, None] * vectors).max(), top)
        converged = residual <= tol + divide(noise, top)
        if start.tol is None:
            allowed = jnp.maximum(_RESOLVED * values, 4 * epsilon(real) * top + noise)
            converged &= (ends.point.residual <= allowed).all()
        log = None if ends.log is None else ends.log * jnp.stack([square, divide(1, top)])[:, None]
        return Spectrum(values * square, vectors, converged, ends.steps.max(), residual, log=log)
