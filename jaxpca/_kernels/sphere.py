"""Riemannian gradient ascent on the unit sphere, one component after another.

It knows the objective only as a function to evaluate and differentiate, and calls no eigensolver.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base.control import scan, while_loop
from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import abs2, divide, norms
from jaxpca._kernels.directions import outside

Objective = Callable[[Array], Array]


class Point(NamedTuple):
    u: Array  # on the sphere, and orthogonal to the earlier components
    value: Array
    gradient: Array  # Euclidean
    slope: Array  # Riemannian: the gradient's part in the tangent space


class Climb(NamedTuple):
    point: Point
    direction: Array
    steps: Array
    log: Array | None  # (2, max_steps): value and residual


def _dot(a: Array, b: Array) -> Array:
    return (a * b.conj()).sum()


def _tangent(v: Array, u: Array, found: Array) -> Array:
    v = outside(v, found)
    return v - _dot(v, u) * u


def _retract(v: Array, found: Array) -> Array:
    v = outside(v, found)
    return v / norms(v)


def _visit(objective: Objective, u: Array, found: Array) -> Point:
    value, gradient = jax.value_and_grad(objective)(u)
    gradient = gradient.conj()
    # Twice, because near the top the slope is a small remainder of the gradient.
    return Point(u, value, gradient, _tangent(_tangent(gradient, u, found), u, found))


def _steepest_step(
    objective: Objective, climb: Climb, found: Array, size: Array | None
) -> tuple[Point, Array]:
    """The automatic size, `1 / 2f(u)`, never lowers a positive semidefinite quadratic."""
    u, value, _, slope = climb.point
    size = 1 / jnp.maximum(2 * value, epsilon(u.dtype) * norms(slope)) if size is None else size
    point = _visit(objective, _retract(u + size * slope, found), found)
    return point, point.slope


def _conjugate_step(objective: Objective, climb: Climb, found: Array) -> tuple[Point, Array]:
    """Go to the top of the great circle along the direction, then bend it (Polak-Ribière)."""
    u, value, _, slope = climb.point
    length = norms(climb.direction)
    heading = climb.direction / length
    # On the circle, f = f(u) cos²t + f'(u) sin t cos t + f(heading) sin²t.
    angle = jnp.arctan2(_dot(slope, heading).real, value - objective(heading)) / 2
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    point = _visit(objective, _retract(cos * u + sin * heading, found), found)
    bend = jnp.maximum(_dot(point.slope, point.slope - slope).real / abs2(slope).sum(), 0)
    carried = length * (cos * heading - sin * u)
    return point, _tangent(point.slope + bend * carried, point.u, found)


def ascend(
    objective: Objective,
    variances: Array,
    starts: Array,
    method: str,
    step_size: Array | None,
    tol: Array,
    max_steps: int,
    record: bool,
) -> tuple[Point, Array, Array | None]:
    """The tops `(k, ...)` reached from `starts` `(k, d)`, the steps taken, and the logs.

    `variances` is the objective along each axis, and sums to 1 or 0.
    """
    eps = epsilon(starts.dtype)
    # The errors of earlier components add to the residual of each later one.
    own_tol = tol / math.sqrt(len(starts) + 1)

    def component(state: tuple[Array, Array], task: tuple[Array, Array]) -> tuple:
        (found, top), (index, start) = state, task

        def residual(point: Point) -> Array:
            return divide(norms(point.slope) / 2, jnp.maximum(top, point.value))

        def unfinished(climb: Climb) -> Array:
            """A small component is held to its own size, as far as rounding allows."""
            u, value, _, slope = climb.point
            rounding = 4 * eps * (jnp.sqrt((abs2(u) * variances).sum()) + 1e-3)
            goal = jnp.clip(rounding, own_tol * value, own_tol * jnp.maximum(top, value))
            return (norms(slope) / 2 > goal) & (climb.steps < max_steps)

        def step(climb: Climb) -> Climb:
            if method == "conjugate":
                point, direction = _conjugate_step(objective, climb, found)
            else:
                point, direction = _steepest_step(objective, climb, found, step_size)
            log = climb.log
            if log is not None:
                log = log.at[:, climb.steps].set(jnp.stack([point.value, residual(point)]))
            return Climb(point, direction, climb.steps + 1, log)

        point = _visit(objective, _retract(_retract(start, found), found), found)
        log = jnp.zeros((2, max_steps), variances.dtype) if record else None
        first = Climb(point, point.slope, jnp.int32(0), log)
        point, _, steps, log = while_loop(unfinished, step, first)
        if log is not None:
            last = jnp.stack([point.value, residual(point)])[:, None]
            log = jnp.where(jnp.arange(max_steps) < steps, log, last)
        return (found.at[index].set(point.u), jnp.maximum(top, point.value)), (point, steps, log)

    nothing = jnp.zeros_like(starts), jnp.zeros((), variances.dtype)
    return scan(component, nothing, (jnp.arange(len(starts)), starts))[1]
