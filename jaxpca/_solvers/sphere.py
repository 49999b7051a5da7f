"""Riemannian gradient ascent: the geometry of orthonormal rows, and a climb on the unit sphere.

It knows the objective only as a function to evaluate and differentiate, and calls no eigensolver.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base.control import scan, while_loop
from jaxpca._base.directions import outside
from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import abs2, adjoint, matmul, norms

Objective = Callable[[Array], Array]


def tangent(v: Array, u: Array) -> Array:
    """Each row of `v` without its parts along the same row of `u` and the earlier ones."""
    if u.ndim == 1:
        return v - _dot(v, u) * u
    return v - matmul(jnp.tril(matmul(v, adjoint(u))), u)


def retract(v: Array, earlier: Array | None = None) -> Array:
    """Gram-Schmidt: each row loses its parts along the `earlier` ones, and gets the length 1."""
    if earlier is not None:  # twice, because what the first pass leaves may be a small remainder
        v = outside(outside(v[None], earlier), earlier)[0]
    if v.ndim == 1:
        return v / norms(v)

    def place(done: Array, index: Array) -> tuple[Array, None]:
        return done.at[index].set(retract(v[index], done)), None

    return scan(place, jnp.zeros_like(v), jnp.arange(len(v)))[0]


class Point(NamedTuple):
    u: Array
    value: Array
    slope: Array  # the Riemannian gradient, which is the gradient's part in the tangent space

    @property
    def residual(self) -> Array:
        """`‖uS - λu‖` for the objective `u S uᴴ`."""
        return norms(self.slope) / 2


def visit(objective: Objective, u: Array) -> Point:
    value, gradient = jax.value_and_grad(objective)(u)
    # Twice, because near the top the slope is a small remainder of the gradient.
    return Point(u, value, tangent(tangent(gradient.conj(), u), u))


class Climb(NamedTuple):
    point: Point
    direction: Array
    steps: Array
    log: Array | None  # (2, max_steps): value and residual


def _dot(a: Array, b: Array) -> Array:
    return (a * b.conj()).sum()


def steepest_step(objective: Objective, climb: Climb, size: Array | None) -> tuple[Point, Array]:
    """The automatic size, `1 / 2f(u)`, never lowers a positive semidefinite quadratic."""
    u, value, slope = climb.point
    size = 1 / jnp.maximum(2 * value, epsilon(u.dtype) * norms(slope)) if size is None else size
    point = visit(objective, retract(u + size * slope))
    return point, point.slope


def conjugate_step(objective: Objective, climb: Climb) -> tuple[Point, Array]:
    """Go to the top of the great circle along the direction, then bend it (Polak-Ribière)."""
    u, value, slope = climb.point
    length = norms(climb.direction)
    heading = climb.direction / length
    # On the circle, f = f(u) cos²t + f'(u) sin t cos t + f(heading) sin²t.
    angle = jnp.arctan2(_dot(slope, heading).real, value - objective(heading)) / 2
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    point = visit(objective, retract(cos * u + sin * heading))
    bend = jnp.maximum(_dot(point.slope, point.slope - slope).real / abs2(slope).sum(), 0)
    carried = length * (cos * heading - sin * u)
    return point, tangent(point.slope + bend * carried, point.u)


def climb_from(
    start: Point,
    step: Callable[[Climb], tuple[Point, Array]],
    goal: Callable[[Point], Array],
    max_steps: int,
    record: bool,
) -> Climb:
    """Step until the residual is within the `goal`. A log is padded with its last entry."""

    def entry(point: Point) -> Array:
        return jnp.stack([point.value, point.residual])

    def unfinished(climb: Climb) -> Array:
        return (climb.point.residual > goal(climb.point)) & (climb.steps < max_steps)

    def advance(climb: Climb) -> Climb:
        point, direction = step(climb)
        log = None if climb.log is None else climb.log.at[:, climb.steps].set(entry(point))
        return Climb(point, direction, climb.steps + 1, log)

    log = jnp.zeros((2, max_steps), start.value.dtype) if record else None
    end = while_loop(unfinished, advance, Climb(start, start.slope, jnp.int32(0), log))
    if end.log is None:
        return end
    taken = jnp.arange(max_steps) < end.steps
    return end._replace(log=jnp.where(taken, end.log, entry(end.point)[:, None]))
