# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pip and pytest, as in: make test PINS=jax==0.11.2 TESTS=tests/kernels
PINS ?=
TESTS ?=
NOTEBOOKS ?=
# MARKS= adds the slow sweeps.
MARKS ?= not exhaustive
# Most of the tests' time goes into compiling small programs, so they skip LLVM's optimisations. XLA_FLAGS= keeps them.
XLA_FLAGS ?= --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
  --xla_cpu_parallel_codegen_split_count=1

BIN := $(VENV)/bin
# The packages that pip installs only to build jdl need no bytecode, which takes a minute to write.
INSTALL := PIP_COMPILE=0 $(BIN)/pip install --compile --quiet --editable
BUILD_INPUTS := pyproject.toml hatch_build.py jdl_kernels/cpu/instruction_sets.py $(wildcard jdl_kernels/cpu/src/*)

.PHONY: demo test lint benchmark demo-weights notebooks reference docs wheel clean

demo: $(VENV)/installed
	@$(BIN)/jdl demo

test: $(VENV)/installed-dev
	XLA_FLAGS="$(XLA_FLAGS)" $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "$(MARKS)" $(TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/installed
	@$(BIN)/python benchmarks/jit_benchmark.py

# Trains the detector that the demo ships, on scenes that the demo never shows.
demo-weights: $(VENV)/installed-dev
	rm -rf build/demo
	$(BIN)/jdl demo --scenes build/demo/scenes --count 3000 --seed 1000000
	$(BIN)/jdl train jdl/demo/demo.cfg build/demo/scenes --out build/demo/run --steps 2000 --batch-size 16 \
	  --learning-rate 0.01 --anchors keep --validations 4
	cp build/demo/run/best.weights jdl/demo/demo.weights

notebooks: $(VENV)/installed-dev
	$(BIN)/python tests/docs/run_notebooks.py $(NOTEBOOKS)

reference: $(VENV)/installed-dev
	$(BIN)/python tests/docs/reference.py

# Any warning, such as a broken link or a docstring that does not parse, fails the build. ruff lays out the signatures.
docs: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" python docs/site/build.py
	@echo "Open build/site/index.html"

# auditwheel gives the wheel the oldest manylinux tag that its libraries allow, and refuses one without them.
wheel: | $(BIN)/pip
	$(BIN)/pip install --quiet uv auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

clean:
	rm -rf $(VENV) build dist .cache jdl_kernels/cpu/libjdl*

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("jdl needs Python 3.11 or later: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing jdl and compiling its CPU kernels; this takes a few minutes."
	$(INSTALL) . $(PINS)
	@touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing jdl with its test tools; this takes a few minutes."
	$(INSTALL) '.[dev]' $(PINS)
	@touch $@ $(VENV)/installed
