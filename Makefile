PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FORMAT ?= q8_0
CACHE ?= q8_0
PROMPT ?= Why is the sky blue?

# pip compiles no bytecode, so Python has to keep that of the modules which it imports.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PIP := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadgroup
SOURCES := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: demo test test-slow test-gpu lint bench clean

demo: .venv/installed
	$(BIN)/blocktensor generate "$(MODEL)" --format "$(FORMAT)" --cache "$(CACHE)" --prompt "$(PROMPT)" --max-new-tokens 80

test: .venv/dev-installed
	$(PYTEST) -m "not slow"

test-slow: .venv/dev-installed
	$(PYTEST) -m slow
	$(PYTEST) -m "not slow" --small-pieces tests/models

# This uses the Python that the machine has, and installs nothing.
test-gpu:
	$(PYTHON) -m tests.gpu

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks

clean:
	rm -rf .venv build

.venv/tools-installed: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch scikit-build-core nanobind cmake ninja
	touch $@

# Editable: Python changes take effect at once, and C++ changes on the next make.
.venv/installed: .venv/tools-installed $(SOURCES)
	$(PIP) --no-build-isolation --config-settings build-dir=build/dev --editable ".[transformers]"
	touch $@

.venv/dev-installed: .venv/installed
	$(PIP) --no-build-isolation --config-settings build-dir=build/dev --editable ".[dev]"
	touch $@
