# Each target installs what it needs into a virtual environment, without root.
# ARGS is passed on, as in `make test ARGS="-k adam"` or `make bench ARGS="--device opencl"`.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The tests start hundreds of interpreters, and without bytecode each would compile the package again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

comma := ,
# The extra that suits the NVIDIA driver and GPUs, if there are any.
CUDA ?= $(shell $(PYTHON) scripts/cuda_extra.py)
# A C compiler from pip, if the system has none that runs.
ZIG ?= $(shell for cc in "$$CC" cc gcc clang; do $$cc --version >/dev/null 2>&1 && exit; done; echo ziglang)

EXTRAS_demo = opencl
EXTRAS_dev = $(if $(filter cuda12,$(CUDA)),test,dev)
EXTRAS_bench = bench

.PHONY: demo test test-slow lint api bench setup opencl-driver clean
.NOTPARALLEL:

demo: $(VENV)/has-demo opencl-driver
	$(BIN)/tercet demo $(ARGS)

test: $(VENV)/has-dev opencl-driver
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/has-dev opencl-driver
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/typecheck.py
	$(BIN)/python scripts/typecheck.py --platform win32

# Records additions to the public surface, in its pinned list and in docs/api.md.
api: $(VENV)/has-dev
	$(BIN)/python -m scripts.public

bench: $(VENV)/has-bench opencl-driver
	$(BIN)/python -m benchmarks $(ARGS)

setup: $(VENV)/has-dev

# PoCL from pip is old, and would sit beside the system's driver, so it comes only where there is none.
opencl-driver:
	@$(BIN)/python -c 'from tercet.devices import opencl; opencl.devices()' 2>/dev/null \
		|| $(INSTALL) 'pyopencl[pocl]' || echo 'pip has no OpenCL driver for this machine; going on without one.'

# Debian's Python has no ensurepip until root installs it, but its pip can fill an environment.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Tercet needs Python 3.10 or later; set PYTHON")'
	$(PYTHON) -m venv $(VENV) || { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install pip; }

$(VENV)/has-%: setup.cfg pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[$(subst $() ,$(comma),$(strip $(EXTRAS_$*) $(CUDA) $(ZIG)))]'
	@touch $@

clean:
	rm -rf .venv .venv-platforms build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
