import collections
import contextlib
import functools
import gc
import os
import tempfile
from importlib.metadata import version

# Nearly all of the suite's time is compilation. These flags shorten it and change no algorithm.
# test_default_flags.py runs without them, and so does every test if this variable is set.
if "JAXPCA_DEFAULT_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = " ".join(
        [
            "--xla_backend_optimization_level=0",
            "--xla_cpu_use_fusion_emitters=false"
            if version("jaxlib").startswith("0.10.")
            else "--xla_cpu_opt_preset=FAST_COMPILE",
            "--xla_gpu_autotune_level=0",
            "--xla_gpu_enable_triton_gemm=false",
            os.environ.get("XLA_FLAGS", ""),
        ]
    )
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import jax
import pytest

import jaxpca
from benchmarks.first_call import memory_maps
from tests.plans import (
    IMPLEMENTATIONS,
    fit_by,
    fit_in_a_batch,
    in_one_program,
    in_small_blocks,
    tuned,
)
from tests.reference import SOLVERS
from tests.sample import covering

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # tracing makes many small objects, and little garbage

_MOST_MAPS = 30_000  # Linux allows 65,530 by default


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run only some cases of sampled tests")
    parser.addoption(
        "--mosaic",
        choices=["interpret", "ptx", "device"],
        help="run tests/fused on the Mosaic kernel, in this way, and not on plain XLA",
    )


def _is_by_numpy(case):
    given = case.callspec.params
    return given.get("implementation") == "numpy" or given.get("fit") in ("auto", "blocks")


def pytest_collection_modifyitems(config, items):
    """With `--sample`, a sampled test keeps its NumPy cases and a cover of those that compile."""
    if not config.getoption("sample"):
        return
    compiling, left_out = collections.defaultdict(dict), set()
    for item in items:
        if item.get_closest_marker("sampled") and not _is_by_numpy(item):
            compiling[item.function][item.nodeid] = item.callspec.params
    for cases in compiling.values():
        chosen = covering(cases)
        # So many tests take the fixture `fit` that each runs half of its ways, and not the same.
        left_out |= cases.keys() - (chosen[::2] if "fit" in cases[chosen[0]] else chosen)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


def pytest_configure(config):
    """Share compiled programs between the workers of one run: many tests need the same ones."""
    if "JAXPCA_TEST_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAXPCA_TEST_CACHE"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXPCA_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["numpy", "xla"])
def implementation(request):
    """What NumPy data is given to. A test that uses it holds both to the same reference."""
    with IMPLEMENTATIONS[request.param]():
        yield request.param


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Each kernel holds memory maps, and a process that needs more than Linux allows crashes."""
    yield
    if memory_maps() > _MOST_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(
    params=[
        "auto",
        "svd",
        "jacobi",
        "topk",
        "ascent",
        "blocks",
        "device",
        "large device",
        "batch",
        "large batch",
    ]
)
def fit(request):
    """Every way to fit one small data set. "auto" and "blocks" are by NumPy, and the rest compile.

    "large" gives it the plans of data that is not unblocked.
    """
    way = request.param
    with contextlib.ExitStack() as stack:
        for word, context in (
            ("large", functools.partial(tuned, unblocked_bytes=0)),
            ("device", in_one_program),
            ("blocks", in_small_blocks),
        ):
            if word in way:
                stack.enter_context(context())
        if way in SOLVERS:
            yield functools.partial(fit_by, way)
        else:
            yield fit_in_a_batch if "batch" in way else jaxpca.fit
