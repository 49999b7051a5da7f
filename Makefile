# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# The compile checks are pinned to the oldest JAX that jaxpca, or its Mosaic kernel, supports.
OLDEST := 0.10.2
MOSAIC := 0.11.2
# Extra requirements for $(VENV), such as jax==0.10.2.
PIN ?=

COMPILE_CHECKS := compile-check-h100 compile-check-mosaic compile-check-tpu
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
LONG_TESTS := tests/engine tests/autodiff tests/fused/test_conformance.py
LONG_TESTS += tests/api/test_values.py tests/api/test_sharding.py
LONG_TESTS += tests/api/test_sparse.py tests/api/test_missing.py
LONG_TESTS += tests/test_default_flags.py tests/test_hangs.py

.PHONY: demo test test-long test-interpret test-ptx lint docs benchmark compile-check $(COMPILE_CHECKS) wheel-check clean

demo: $(VENV)/.sklearn
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(LONG_TESTS:%=--ignore=%)

test-long: $(VENV)/.test
	$(VENV)/bin/python $(PYTEST) $(LONG_TESTS)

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
mosaic_PACKAGES := jax==$(MOSAIC) jax-cuda13-plugin==$(MOSAIC) 'nvidia-cuda-nvcc==13.5.*'
mosaic_PACKAGES += pytest-xdist scikit-learn
tpu_PACKAGES := jax==$(OLDEST) 'libtpu==0.0.42.*'

compile-check: $(COMPILE_CHECKS)

$(COMPILE_CHECKS): compile-check-%: .venv-%/.compiler
	$(OFFLINE) .venv-$*/bin/python -m benchmarks.compile_check $*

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
