"""The ways to run the fused body. Without `--mosaic`, they are plain XLA's."""

import contextlib
import functools
import itertools
import types
from unittest import mock

import jax
import pytest

from benchmarks.absent import absent_devices, mosaic_kernels
from jaxpca._fused import mosaic
from tests.fused import ptx
from tests.plans import force_platform, tuned

# PTX lets an inverse root err by 2^-22.9, and a result is rounded after this.
BIASES = itertools.cycle([2**-23, -(2**-23)])
# By the lowered program. Mosaic dumps a kernel only the first time that it compiles it.
KERNELS = {}


def through_ptx(kernel, body, *, out_type, grid, **options):
    """In the place of `plgpu.kernel`: compile for an H100, and execute what comes out."""

    def launch(*operands):
        card = jax.sharding.make_single_device_sharding(absent_devices("h100")[0])
        shaped = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=card) for a in operands]
        with mosaic_kernels() as made:
            lowered = jax.jit(kernel(body, out_type=out_type, grid=grid, **options)).lower(*shaped)
            lowered.compile()
        (compiled,) = KERNELS.setdefault(lowered.as_text(), made)
        shapes, bias = [result.shape for result in out_type], next(BIASES)

        def execute(*arrays):
            return ptx.run(compiled, *grid, arrays, shapes, bias)

        return jax.pure_callback(execute, out_type, *operands)

    return launch


def through_the_interpreter(launch, params, task, operands):
    """It has effects, which a plan may not, so it runs as a program of its own."""
    run = jax.jit(functools.partial(launch, task, interpret=params))
    shapes = jax.eval_shape(run, operands)
    return jax.pure_callback(lambda operands: jax.device_get(run(operands)), shapes, operands)


def simulated(how):
    from jaxpca._fused import threads

    if how == "ptx":
        jax.config.update("jax_enable_compilation_cache", False)  # a hit would dump no PTX
        fake = functools.partial(through_ptx, threads.plgpu.kernel)
        return mock.patch.object(threads.plgpu, "kernel", fake)
    params = threads.plgpu.InterpretGPUParams()
    fake = functools.partial(through_the_interpreter, threads.launch, params)
    return mock.patch.object(threads, "launch", fake)


@pytest.fixture
def way(request):
    """The way's name, while fits are steered to it."""
    name = request.param
    with contextlib.ExitStack() as stack:
        stack.enter_context(tuned(unblocked_bytes=0))
        stack.enter_context(force_platform("cpu" if name == "cpu" else "gpu"))
        if name in ("ptx", "interpret"):
            card = types.SimpleNamespace(compute_capability="9.0")
            stack.enter_context(mock.patch.object(mosaic, "cards", lambda: [card]))
            stack.enter_context(simulated(name))
        yield name
