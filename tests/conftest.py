import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

# Nearly all of the suite's time is compilation. These flags shorten it and change no algorithm.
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

from jaxpca._base.platforms import force_platform

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000)  # tracing makes many small objects, and little garbage

_MOST_MAPS = 30_000  # Linux allows 65,530 by default


def pytest_configure(config):
    """Share compiled programs between the workers of one run: many tests need the same ones."""
    if "JAXPCA_TEST_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAXPCA_TEST_CACHE"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXPCA_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Each kernel holds memory maps, and a process that needs more than Linux allows crashes."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _one_platform(request):
    """Trace only this device's plans, unless the choice between platforms is under test."""
    if request.node.get_closest_marker("all_platforms"):
        yield
    else:
        with force_platform(jax.default_backend()):
            yield
