"""The leading eigenpairs by gradient ascent, one after another, each accurate relative to itself.

A component that is found is reflected onto the axis of its largest entry, and that axis is dropped
(Householder deflation). The next is then the top of a problem in which no larger variance is left,
so its gradient errs by a few ε of its own variance. Projecting the earlier components out of
each gradient instead would leave a few ε of theirs.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.batches import each_element
from jaxpca._base.control import scan
from jaxpca._base.directions import random_rows, unit_rows
from jaxpca._base.floats import epsilon, power_of_two
from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul, norms, root
from jaxpca._solvers import sphere
from jaxpca._solvers.operators import Dense, Factored
from jaxpca._solvers.solver import Solver, Spectrum, Start

MAX_STEPS = 5000
# The length of the random direction added to a given start. It must be large enough that a missed
# direction, which gets about 1/√d of it, keeps the residual above the tolerance.
_JOLT = 0.5
# A residual of this share of its own variance shows that a component is within 1% of the top.
_RESOLVED = 1e-4


def _reflect(rows: Array, reflector: Array) -> Array:
    return rows - matmul(rows, reflector.conj())[:, None] * reflector


def _reflector(u: Array, axis: Array) -> Array:
    """The normal, of length √2, of the reflection that takes `u` onto the marked `axis`."""
    entry = abs(jnp.where(axis, u, 0)).sum()
    return jnp.where(axis, u + u / entry, u) / jnp.sqrt(1 + entry)


class _Matrix(NamedTuple):
    """The objective `u S uᴴ`."""

    s: Array

    def variance(self, u: Array) -> Array:
        return (matmul(u, self.s) * u.conj()).real.sum()

    def deflated(self, reflector: Array, live: Array, variances: Array) -> tuple[Self, Array]:
        """On the `live` axes after the reflection, and the total variance that is left.

        An axis that holds only a few ε of the columns' `variances` is cleared, or its noise
        would hide the smaller columns.
        """
        s = _reflect(adjoint(_reflect(self.s, reflector)), reflector)
        inverse = jnp.where(live, divide(1, root(variances)), 0)
        held, noise = s * inverse[:, None] * inverse, noise_level(s.dtype)
        live &= (diagonal(held) > noise) | (abs2(held).sum(1) > (noise / 8) ** 2 * live.sum())
        s = jnp.where(live[:, None] & live, s, 0)
        return self._replace(s=s), abs(diagonal(s)).sum()


class _Factor(NamedTuple):
    """The objective `‖Y uᴴ‖²`. Its methods mean what those of `_Matrix` do."""

    y: Array

    def variance(self, u: Array) -> Array:
        return abs2(matmul(self.y, u.conj())).sum()

    def deflated(self, reflector: Array, live: Array, variances: Array) -> tuple[Self, Array]:
        y = _reflect(self.y, reflector)
        held = abs2(y).sum(0)
        live &= held > noise_level(y.dtype) ** 2 * variances
        return self._replace(y=jnp.where(live, y, 0)), jnp.where(live, held, 0).sum()


class _Remainder(NamedTuple):
    """What is left to solve, on the axes that the reflections so far have made."""

    form: _Matrix | _Factor
    total: Array
    live: Array  # (d,), the axes that no component has taken
    starts: Array  # (k, d)
    top: Array  # the largest variance so far


class _Summit(NamedTuple):
    u: Array
    value: Array
    resolved: Array
    steps: Array
    log: Array | None


def _undo_reflections(found: Array, reflectors: Array) -> Array:
    """Each row of `found` lies on the axes that the reflectors before it made."""

    def undo(rows: Array, task: tuple[Array, Array]) -> tuple[Array, None]:
        index, reflector = task
        later = jnp.arange(len(rows))[:, None] > index
        return jnp.where(later, _reflect(rows, reflector), rows), None

    return scan(undo, found, (jnp.arange(len(found)), reflectors), reverse=True)[0]


@dataclasses.dataclass(frozen=True)
class Ascent(Solver):
    name = "ascent"
    relative = True
    iterative = True
    measures_residual = True
    method: str = "conjugate"
    max_steps: int = MAX_STEPS  # for each component
    record: bool = False

    def calls_library(self, size: int) -> bool:
        return False

    def __call__(self, operator: Dense | Factored, count: int, start: Start) -> Spectrum:
        form = _Matrix(operator.matrix) if isinstance(operator, Dense) else _Factor(operator.factor)
        element = functools.partial(self._element, count)
        batch = batch_last.to_first((form, abs(operator.diagonal)))
        pairs = batch_last.from_first(each_element(element, *batch, start))
        # Rounding may have put the components of a tie in the wrong order.
        values, vectors = batch_last.falling(pairs.values, pairs.vectors, count)
        return pairs._replace(values=values, vectors=vectors)

    def _summit(self, rest: _Remainder, index: Array, tol: Array, size: Array | None) -> _Summit:
        """The top of what is left, climbed in units that bring its variance near 1."""
        unit = power_of_two(jnp.sqrt(rest.total))
        square, eps = unit * unit, epsilon(unit.dtype)
        least = rest.total / square / len(rest.live)  # a lower top is noise, and may be negative

        def objective(u: Array) -> Array:
            return jnp.where(rest.total > 0, rest.form.variance(u / unit), 0)

        def goal(point: sphere.Point) -> Array:
            """Relative to its own variance, as far as rounding allows."""
            own = jnp.maximum(point.value, least)
            return jnp.clip(4 * eps * own, tol * own, tol * jnp.maximum(rest.top / square, own))

        step = functools.partial(sphere.conjugate_step, objective)
        if self.method == "gradient":
            size = None if size is None else divide(size, rest.total / square)
            step = functools.partial(sphere.steepest_step, objective, size=size)
        start = sphere.visit(objective, sphere.retract(jnp.where(rest.live, rest.starts[index], 0)))
        point, _, steps, log = sphere.climb_from(start, step, goal, self.max_steps, self.record)

        # A last step to the gradient's own direction shrinks what the component holds of each
        # lesser one by the ratio of their variances. The reflection would pass that on to them.
        resolved = point.residual <= _RESOLVED * jnp.maximum(point.value, least)
        arrived = (resolved | (point.residual <= goal(point))) & (point.value > least / 2)
        u = jnp.where(arrived, unit_rows(point.gradient), point.u)
        log = None if log is None else log * square
        return _Summit(u, point.value * square, resolved, steps, log)

    def _element(self, k: int, form: _Matrix | _Factor, variances: Array, start: Start) -> Spectrum:
        dtype, total, d = form[0].dtype, variances.sum(), len(variances)
        default = jnp.asarray(1e-5 if total.dtype == jnp.float32 else 1e-10, total.dtype)
        tol = default if start.tol is None else start.tol
        noise = 0 if start.noise is None else start.noise
        starts = random_rows(start.seed, 0, (k, d), dtype)
        if start.init is not None:
            starts = unit_rows(start.init) + _JOLT * unit_rows(starts)

        def component(rest: _Remainder, index: Array) -> tuple[_Remainder, tuple[_Summit, Array]]:
            # The errors of earlier components add to the residual of each later one.
            summit = self._summit(rest, index, tol / math.sqrt(k + 1), start.step_size)
            axis = jnp.arange(d) == abs(summit.u).argmax()
            reflector, live = _reflector(summit.u, axis), rest.live & ~axis
            if k > 1:
                form, left = rest.form.deflated(reflector, live, variances)
                left = jnp.where(left > noise, left, 0)
                top = jnp.maximum(rest.top, summit.value)
                rest = _Remainder(form, left, live, _reflect(rest.starts, reflector), top)
            return rest, (summit, reflector)

        whole = _Remainder(form, total, jnp.ones(d, bool), starts, jnp.zeros_like(total))
        summits, reflectors = scan(component, whole, jnp.arange(k))[1]
        values, top = summits.value, summits.value.max()
        vectors = _undo_reflections(summits.u, reflectors)

        products = jax.vmap(jax.grad(form.variance))(vectors).conj() / 2
        residual = divide(norms(products - values[:, None] * vectors).max(), top)
        converged = residual <= tol + divide(noise, top)
        if start.tol is None:
            converged &= summits.resolved.all()
        log = summits.log
        if log is not None:
            log = log.at[:, 1].set(divide(log[:, 1], top))
        return Spectrum(values, vectors, converged, summits.steps.max(), residual, log=log)
