# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# The oldest JAX that jaxpca supports, and that its Mosaic kernel does.
OLDEST := 0.10.2
OLDEST_MOSAIC := 0.11.2
# Extra requirements for $(VENV), such as jax==0.10.2.
PIN ?=

COMPILE_CHECKS := compile-check-h100 compile-check-mosaic compile-check-mosaic-oldest compile-check-tpu
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
LONG_TESTS := tests/engine tests/autodiff tests/fused/test_conformance.py
LONG_TESTS += tests/api/test_values.py tests/api/test_sharding.py
LONG_TESTS += tests/api/test_sparse.py tests/api/test_missing.py
LONG_TESTS += tests/test_default_flags.py tests/test_hangs.py tests/test_accelerators.py
# Those of them that a new release of JAX is most likely to break.
COMPILER_TESTS := tests/engine/test_plans.py tests/engine/test_small_variances.py
COMPILER_TESTS += tests/autodiff/test_mixed_units.py tests/fused/test_conformance.py
COMPILER_TESTS += tests/api/test_sharding.py tests/api/test_missing.py
COMPILER_TESTS += tests/test_default_flags.py tests/test_hangs.py tests/test_accelerators.py

.PHONY: demo test test-long test-compiler test-interpret test-ptx lint docs benchmark compile-check $(COMPILE_CHECKS) wheel-check clean

demo: $(VENV)/.sklearn
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(LONG_TESTS:%=--ignore=%)

test-long: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(LONG_TESTS)

test-compiler: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(COMPILER_TESTS)

# The flags that shorten compilation change the interpreter's rounding.
test-interpret: $(VENV)/.test
	JAXPCA_DEFAULT_FLAGS=1 $(VENV)/bin/python $(PYTEST) tests/fused/test_conformance.py --mosaic=interpret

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
mosaic_PACKAGES := --upgrade 'jax[cuda13-local]' 'nvidia-cuda-nvcc==13.5.*' pytest-xdist scikit-learn
mosaic-oldest_PACKAGES := 'jax[cuda13-local]==$(OLDEST_MOSAIC)' 'nvidia-cuda-nvcc==13.5.*'
tpu_PACKAGES := jax==$(OLDEST) 'libtpu==0.0.42.*'

compile-check: $(COMPILE_CHECKS)

$(COMPILE_CHECKS): compile-check-%: .venv-%/.compiler
	$(OFFLINE) .venv-$*/bin/python -m benchmarks.compile_check $(*:-oldest=)

test-ptx: .venv-mosaic/.compiler
	JAX_PLATFORMS=cpu $(OFFLINE) .venv-mosaic/bin/python $(PYTEST) tests/fused/test_conformance.py --mosaic=ptx

wheel-check:
	PYTHON=$(PYTHON) bash .ci/wheel-check

clean:
	rm -rf .venv .venv-* site dist

.venv-%/.compiler: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q $($*_PACKAGES)
	touch $@

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q -e ".[$*]" $(PIN)
	touch $@
