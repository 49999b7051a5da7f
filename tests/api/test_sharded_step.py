"""On eight simulated devices, with a mesh of two axes, against one device or NumPy."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import jaxpca
from tests.hard_tables import assert_no_variance_is_lost, exact_spectrum
from tests.reference import (
    assert_eigenpairs,
    assert_promise,
    assert_relative,
    f32,
    normal,
    with_spectrum,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="Needs eight devices.")
BOTH, COLUMNS, ROWS = P("data", "model"), P(None, ("data", "model")), P(("model", "data"), None)


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType[request.param],) * 2)
    with jax.set_mesh(mesh):
        yield mesh


def on_one_device(function, *arrays):
    with jax.set_mesh(None):
        return jax.device_get(jax.jit(function)(*jax.device_get(arrays)))


def largest_gather(compiled):
    """In entries. A sum over the devices can serve as a gather, so those count too."""
    results = re.findall(r"= (.*?) all-(?:gather|reduce)(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def compiled_locally(function, *arrays, shards=4):
    """It gathers less than a shard of the first argument, and holds at most so many shards."""
    compiled = jax.jit(function).lower(*arrays).compile()
    shard = sum(leaf.size for leaf in jax.tree.leaves(arrays[0])) / 8
    assert largest_gather(compiled) < shard
    assert compiled.memory_analysis().temp_size_in_bytes <= shards * 4 * shard
    return compiled


def assert_sharded(a, mesh, *spec):
    assert a.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), a.ndim)


SHAPES = {"tall": (8200, 64), "square": (1032, 1024), "wide": (64, 8200)}


@pytest.mark.sampled
@pytest.mark.parametrize("spec", [BOTH, COLUMNS, ROWS], ids=["both", "columns", "rows"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_fit_gathers_nothing_at_any_size(mesh, shape, spec):
    (n, d), fit = SHAPES[shape], functools.partial(jaxpca.fit, n_components=3)
    x = with_spectrum(n, d, 1 / np.arange(1, 60), offset=3)
    untidy = x.copy()
    untidy[:, 5] = untidy[:, -1] = 1e6 * x[:, 5]  # which takes the later rounds
    compiled = compiled_locally(fit, jax.device_put(x, spec))
    model, deflated = (compiled(jax.device_put(a, spec)) for a in (x, untidy))
    assert_sharded(model.components, mesh, None, spec[1])
    assert_promise(jax.device_get(model), x)
    assert deflated.info.converged
    assert_no_variance_is_lost(deflated.explained_variance, *exact_spectrum(untidy, None))
    larger = (10 * n, d) if n > d else (n, 10 * d)
    compiled_locally(fit, jax.ShapeDtypeStruct(larger, "f4", sharding=NamedSharding(mesh, spec)))


@pytest.mark.sampled
@pytest.mark.parametrize("shape", SHAPES)
def test_a_gradient_and_warm_steps(mesh, shape):
    def loss(x, start):
        model = jaxpca.fit(x, 3)
        warm = jaxpca.fit(x, 3, solver="topk", init=start, max_steps=2)
        return (model.components**3).sum() + (jaxpca.transform(model, x) ** 3).mean(), warm

    x = with_spectrum(*SHAPES[shape], 1 / np.arange(1, 60))
    start = on_one_device(lambda x: jaxpca.fit(x, 3).components, x)
    arrays = jax.device_put(x, BOTH), jax.device_put(start, P(None, "model"))
    both = jax.grad(loss, has_aux=True)
    gradient, warm = compiled_locally(both, *arrays, shards=8)(*arrays)
    assert_sharded(gradient, mesh, *BOTH)
    assert_relative(gradient, on_one_device(both, x, start)[0], 1e-3)
    np.testing.assert_allclose(warm.components, start, atol=1e-4)


def of_a_model(x):
    model = jaxpca.fit(x, 3, scale=True, weights=abs(x).sum(1))
    rows = jaxpca.inverse_transform(model, jaxpca.transform(model, x))
    density = jaxpca.log_likelihood(model, x, jaxpca.noise_variance(model, x))
    distances = jaxpca.hotelling_t2(model, x), jaxpca.q_residual(model, x), density
    first = jaxpca.truncate(jaxpca.align(model, model), 2)
    figures = jaxpca.summary(first), jaxpca.components_for_variance(model, 0.1)
    return rows, distances, figures, jaxpca.whitening_matrix(model), jaxpca.center(x)


def of_the_covariance(x):
    moments = jaxpca.update_moments(jaxpca.init_moments(x.shape[1]), x)
    model = jaxpca.fit_moments(jaxpca.merge_moments(moments, moments), 3)
    return (
        model.components,
        jaxpca.covariance(x),
        jaxpca.projector(x, 3),
        jaxpca.whitening_matrix(x),
    )


def of_the_objective(x):
    u = jaxpca.maximize_variance(x, 2).components
    moved = jaxpca.ascent_step(u, x, 0.1), jaxpca.power_step(u, x)
    values = jaxpca.projection_variance(u, x), jaxpca.reconstruction_error(u, x)
    return moved, values, jaxpca.verify(u, x).ok, jaxpca.principal_angles(u, np.eye(2, 32))


def of_groups_and_holes(x):
    models = jaxpca.fit_groups(x, (x.sum(1) > 16).astype(int), 2, n_groups=2)
    holed = jnp.where(x > 0.9, jnp.nan, x)
    filled = jaxpca.impute(jaxpca.fit_missing(holed, 2), holed)
    return models.components, filled, jaxpca.fit(x, 2, solver="svd").components


def of_a_matrix(a):
    found = jaxpca.eigenpairs(a, 2), jaxpca.fit_covariance(a, 2), jaxpca.fit_kernel(a, 2)
    return found[0].vectors, found[1].components, jaxpca.transform(found[2], a)


@pytest.mark.sampled
@pytest.mark.parametrize("is_manual", [False, True], ids=["whole", "partly manual"])
@pytest.mark.parametrize(
    "function", [of_a_model, of_the_covariance, of_the_objective, of_groups_and_holes, of_a_matrix]
)
def test_every_function(mesh, function, is_manual):
    parts = [with_spectrum(8192, 32, seed=seed) for seed in range(1 + is_manual)]
    if function is of_a_matrix:
        parts = [x[:512] @ x[:512].T for x in parts]
    x = jax.device_put(np.concatenate(parts), BOTH)

    def stacked(x):
        return jax.tree.map(lambda a: a[None], function(x))

    if is_manual:
        specs = {"in_specs": P("data"), "out_specs": P("data")}
        stacked = jax.shard_map(stacked, **specs, axis_names={"data"})
    compiled = jax.jit(stacked).lower(x).compile()
    # The blocks of groups and the triangles of the shards have a fixed size, which shows here.
    assert function is of_groups_and_holes or largest_gather(compiled) < x.size / 8
    found = jax.tree.leaves(jax.device_get(compiled(x)))
    expected = jax.tree.leaves(on_one_device(function, parts[-1]))
    for ours, theirs in zip(found, expected, strict=True):
        assert_relative(f32(ours[-1]), f32(theirs), 1e-3)


@pytest.mark.parametrize("mesh", ["Explicit"], indirect=True)
def test_a_sketch_and_a_function_of_a_matrix(mesh):
    def sketched(x):
        sketch = jaxpca.update_moments(jaxpca.init_moments(x.shape[1], rank=4), x)
        return jaxpca.fit_moments(sketch).components

    def root(a):
        return jaxpca.matrix_function(jnp.sqrt, a)

    x = with_spectrum(64, 8192)
    compiled = compiled_locally(sketched, placed := jax.device_put(x, BOTH), shards=12)
    assert_relative(compiled(placed), on_one_device(sketched, x), 1e-4)
    found = np.asarray(root(jax.device_put(x @ x.T, BOTH)))
    assert_relative(found @ found, x @ x.T, 1e-5)


def test_large_groups_and_holes_gather_nothing():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)
    x = jax.ShapeDtypeStruct((10**6, 32), "f4", sharding=NamedSharding(mesh, BOTH))
    compiled_locally(of_groups_and_holes, x, shards=12)


def test_tiles_of_incomplete_rows_keep_their_order(mesh, monkeypatch):
    monkeypatch.setattr("jaxpca._model.incomplete._TILE_ENTRIES", 500)
    x = with_spectrum(200, 12)
    holed = np.where(normal(x.shape) > 1, np.nan, x)
    model = on_one_device(lambda x: jaxpca.fit(x, 2), x)
    filled = jaxpca.impute(model, jax.device_put(holed, BOTH))
    assert_relative(filled, on_one_device(jaxpca.impute, model, holed), 1e-5)


def test_an_operators_leaves_stay_on_their_devices(mesh):
    """Its padding must not pass for eigenvalues of 0, which would be the smallest."""
    specs = {"a": BOTH, "b": P("model", "data"), "c": P(None, "model"), "d": P(), "e": P()}
    shapes = {"a": (256, 512), "b": (512, 256), "c": (33, 128), "d": (3,), "e": ()}
    host = {name: np.asarray(3 + np.tanh(normal(shapes[name]))) for name in specs}
    host["a"][5, 7], host["d"][2], host["e"][...] = 0.5, 1, 1.5
    sizes = jax.device_put(host, {name: NamedSharding(mesh, specs[name]) for name in specs})

    def least(sizes, **options):
        times = functools.partial(jax.tree.map, jnp.multiply, sizes)
        return jaxpca.eigenpairs(times, 3, like=sizes, which="smallest", **options)

    found = compiled_locally(least, sizes, shards=60)(sizes)
    warm = least(sizes, init=found, solver="topk")
    assert_relative(warm.values, found.values, 1e-4)
    for name, spec in specs.items():
        assert_sharded(found.vectors[name], mesh, None, *spec)
    found = jax.device_get(found)
    assert found.info.converged
    np.testing.assert_allclose(found.values, [0.5, 1, 1.5], rtol=1e-4)
    peaks = found.vectors["a"][0, 5, 7], found.vectors["d"][1, 2], found.vectors["e"][2]
    np.testing.assert_allclose(peaks, 1, rtol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("is_shared", [False, True], ids=["its own", "shared"])
def test_an_operator_inside_shard_map(mesh, is_shared):
    """Each device has a covariance of its own, or all of them share one by a sum."""
    x = with_spectrum(200, 64)

    @jax.shard_map(
        in_specs=P("data"), out_specs=P() if is_shared else P("data"), axis_names={"data"}
    )
    def top(rows):
        def times(v):
            image = rows.T @ (rows @ v)
            return jax.lax.psum(image, "data") if is_shared else image

        return jax.tree.map(lambda a: a[None], jaxpca.eigenpairs(times, 2, like=jnp.zeros(64)))

    found, rows = (
        jax.device_get(jax.jit(top)(jax.device_put(x, P("data")))),
        x[100 * (1 - is_shared) :],
    )
    assert_eigenpairs(found[-1], rows.T @ rows)


def test_running_moments_count_each_row_once(mesh):
    x, weights = normal((5, 104, 4)) + 100, f32(np.arange(520) % 3).reshape(5, 104)
    weights[1, :52] = 0  # some devices have nothing in that step
    axes = "data", "model"

    @jax.shard_map(in_specs=P(None, axes), out_specs=P())
    def run(x, weights):
        def step(moments, chunk):
            options = {"weights": chunk[1], "decay": 0.9, "axis_name": axes}
            return jaxpca.update_moments(moments, chunk[0], **options), None

        moments = jax.lax.scan(step, jaxpca.init_moments(4), (x, weights))[0]
        return jaxpca.fit_moments(moments, ddof=0)

    model = jax.device_get(jax.jit(run)(*jax.device_put((x, weights), P(None, axes))))
    decayed = (weights * 0.9 ** np.arange(5)[::-1, None]).ravel()
    np.testing.assert_allclose(model.n_samples, decayed.sum(), rtol=1e-6)
    assert_promise(model, x.reshape(-1, 4), weights=decayed, ddof=0)


def test_a_power_step_has_no_loop_and_no_gather(mesh):
    def step(x, directions):
        return jaxpca.power_step(directions, x)

    arrays = (
        jax.device_put(normal((2048, 1024)), BOTH),
        jax.device_put(normal((8, 1024)), P(None, "model")),
    )
    compiled = compiled_locally(step, *arrays)
    assert not re.search(r" (while|all-gather)\(", compiled.as_text())
    assert_sharded(compiled(*arrays), mesh, None, "model")
    assert_relative(compiled(*arrays), on_one_device(step, *arrays), 1e-4)
    compiled_locally(
        step, jax.ShapeDtypeStruct((20_480, 1024), "f4", sharding=arrays[0].sharding), arrays[1]
    )


def test_vmap_leaves_a_batch_split_by_its_elements(mesh):
    def solve(x):
        model = jaxpca.fit(x, 2)
        moved = jaxpca.power_step(model, x)
        return jaxpca.eigenpairs(x.T @ x).values, jaxpca.verify(model, x).ok, moved

    x = jax.device_put(normal((800, 16, 3)), P(("data", "model")))
    assert " all-to-all(" not in jax.jit(jax.vmap(solve)).lower(x).compile().as_text()


def test_an_operator_gathers_nothing_with_no_mesh_set():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)
    sizes = jax.ShapeDtypeStruct((1024, 1024), "f4", sharding=NamedSharding(mesh, BOTH))
    compiled_locally(lambda w: jaxpca.eigenpairs(lambda v: w * v, 2, like=w), sizes, shards=60)
