# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# The oldest JAX that jaxpca supports, which is also the one that the compile check is pinned to.
OLDEST := 0.10.2
# Extra requirements for $(VENV), such as jax==0.10.2.
PIN ?=

.PHONY: demo test lint docs benchmark compile-check compile-check-h100 compile-check-tpu wheel-check clean

demo: $(VENV)/.sklearn
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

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
h100_PACKAGES := jax-cuda12-plugin==$(OLDEST) jax-cuda12-pjrt==$(OLDEST) nvidia-cuda-nvcc-cu12
tpu_PACKAGES := 'libtpu==0.0.42.*'

compile-check: compile-check-h100 compile-check-tpu

compile-check-h100 compile-check-tpu: compile-check-%: .venv-%/.compiler
	$(OFFLINE) .venv-$*/bin/python -m benchmarks.compile_check $*

wheel-check:
	PYTHON=$(PYTHON) bash .ci/wheel-check

clean:
	rm -rf .venv .venv-* site dist

.venv-%/.compiler: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q jax==$(OLDEST) jaxlib==$(OLDEST) $($*_PACKAGES)
	touch $@

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q -e ".[$*]" $(PIN)
	touch $@
