# Every target makes the virtual environment that it needs.
# The newest JAX needs Python 3.12, so that or a newer one is taken where there is one.
PYTHON ?= $(shell PATH="$(PATH)" $(UV) python find --system '>=3.12' 2>/dev/null || echo python3)
VENV ?= .venv
# Extra requirements for $(VENV), such as jax==0.10.2.
PIN ?=
# Arguments for pytest. Without this one, every case of every test runs.
ARGS ?= --sample

# The oldest JAX that jaxpca supports, and that its Mosaic kernel does.
OLDEST := 0.10.2
OLDEST_MOSAIC := 0.11.2
ON_OLDEST := VENV=.venv-oldest PYTHON=3.11 PIN="jax==$(OLDEST) jaxlib==$(OLDEST)"
ON_NEWEST := VENV=.venv-newest PYTHON=3.12

UV := .venv-uv/bin/uv
# uv looks for each Python on the PATH, and pyenv's are not there.
export PATH := $(PATH)$(subst $() ,,$(addprefix :,$(wildcard $(HOME)/.pyenv/versions/*/bin)))
# uv compiles no bytecode, and without it each process takes ten seconds to import JAX.
unexport PYTHONDONTWRITEBYTECODE

PYTEST = -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)
# The tests that take long to compile.
LONG_TESTS := tests/engine tests/autodiff tests/base tests/fused/test_conformance.py
LONG_TESTS += $(foreach name,ascent export missing operators scale sharded_step sharding sparse stiff values verify,\
	tests/api/test_$(name).py)
LONG_TESTS += $(foreach name,accelerators default_flags docs hangs,tests/test_$(name).py)
# What another release of JAX is most likely to break.
COMPILER_TESTS := tests/engine/test_plans.py::test_every_platforms_plans
COMPILER_TESTS += tests/test_default_flags.py::test_fits_with_and_without_deflation
COMPILER_TESTS += tests/test_default_flags.py::test_a_gradient tests/test_hangs.py
COMPILER_TESTS += tests/engine/test_small_variances.py::test_copies_totals_and_near_copies_of_large_columns
COMPILER_TESTS += tests/api/test_export.py tests/api/test_files.py
COMPILER_TESTS += tests/api/test_sharding.py::test_eager_calls
COMPILER_TESTS += tests/api/test_operators.py::test_sharded_vectors_stay_sharded
COMPILER_TESTS += 'tests/test_docs.py::test_page[README.md]'

COMPILE_CHECKS := compile-check-h100 compile-check-mosaic compile-check-mosaic-oldest compile-check-tpu

.PHONY: demo test test-long test-compiler test-interpret test-ptx test-all ci lint docs benchmark
.PHONY: compile-check $(COMPILE_CHECKS) wheel-check clean
.PRECIOUS: .venv-%/.compiler

demo: $(VENV)/.sklearn
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(addprefix --ignore=,$(LONG_TESTS))

test-long: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(LONG_TESTS)

test-compiler: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(COMPILER_TESTS)

# The flags that shorten compilation change the interpreter's rounding.
test-interpret: $(VENV)/.test
	JAXPCA_DEFAULT_FLAGS=1 $(VENV)/bin/python $(PYTEST) tests/fused/test_conformance.py --mosaic=interpret

test-ptx: .venv-mosaic/.compiler
	JAX_PLATFORMS=cpu $(OFFLINE) .venv-mosaic/bin/python $(PYTEST) tests/fused/test_conformance.py --mosaic=ptx

# A sample of every test's cases on the newest JAX, and of a few tests on the oldest.
ci: $(UV)
	$(MAKE) --jobs=2 --output-sync compile-check-h100 compile-check-mosaic test-ptx wheel-check \
		lint docs $(ON_NEWEST) QUICK=--quick ARGS="-n 0 -k 'bad_elements and not 128'"
	$(MAKE) test test-long $(ON_NEWEST)
	$(MAKE) test-compiler $(ON_OLDEST)

# Every case of every test, on both.
test-all:
	$(MAKE) test test-long $(ON_OLDEST) ARGS=
	$(MAKE) test test-long test-interpret test-ptx $(ON_NEWEST) ARGS=
	$(MAKE) compile-check

lint: $(VENV)/.test $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.docs
	$(VENV)/bin/mkdocs build --strict

benchmark: $(VENV)/.benchmark
	$(VENV)/bin/python -m benchmarks

# Where the system allows it, the compilers run with no network at all.
OFFLINE = $(shell unshare -rn true 2>/dev/null && echo unshare -rn)
h100_PACKAGES := jax==$(OLDEST) jax-cuda12-plugin==$(OLDEST) nvidia-cuda-nvcc-cu12
# The extra holds JAX back to the newest release whose CUDA plug-in installs.
mosaic_PACKAGES := 'jax[cuda13-local]' 'nvidia-cuda-nvcc==13.5.*' pytest-xdist scikit-learn
mosaic-oldest_PACKAGES := 'jax[cuda13-local]==$(OLDEST_MOSAIC)' 'nvidia-cuda-nvcc==13.5.*'
tpu_PACKAGES := jax==$(OLDEST) 'libtpu==0.0.42.*'

compile-check: $(COMPILE_CHECKS)

$(COMPILE_CHECKS): compile-check-%: .venv-%/.compiler
	$(OFFLINE) .venv-$*/bin/python -m benchmarks.compile_check $(*:-oldest=) $(QUICK)

wheel-check: $(UV)
	UV=$(abspath $(UV)) UV_PYTHON=$(PYTHON) bash .ci/wheel-check

clean:
	rm -rf .venv .venv-* site dist

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/python -m pip install -q uv

.venv-%/.compiler: Makefile | $(UV)
	$(UV) venv -q --clear --python 3.12 $(@D)
	$(UV) pip install -q --python $(@D) $($*_PACKAGES)
	touch $@

$(VENV)/pyvenv.cfg: | $(UV)
	$(UV) venv -q --python $(PYTHON) $(VENV)

$(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg $(UV)
	$(UV) pip install -q --python $(VENV) -e ".[$*]" $(PIN)
	touch $@
