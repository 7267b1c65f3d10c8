# Each target first installs what it needs into .venv. PYTHON must be 3.12 or newer.
PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12,\
	$(shell $(name) -c 'import sys; sys.version_info >= (3, 12) and print(sys.executable)' 2>/dev/null)))
BIN := .venv/bin
CPP := $(wildcard src/sumout/_execute/native/cpp/* src/sumout/pymc/_sampling/*.cc)

.PHONY: demo test fuzz test-oldest lint bench
.PRECIOUS: .venv/has-%

demo: .venv/has-examples
	$(BIN)/python examples/earthquakes.py

test: .venv/has-dev
	$(BIN)/pytest -n 2

# A sample of every test file, on the oldest supported versions and beside pymc-extras.
test-oldest: .venv-oldest/has-dev
	.venv-oldest/bin/pytest -n 2 --one-in 10

fuzz: .venv/has-dev
	$(BIN)/python -m tests.discover.fuzz

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

# pymc-extras declares an older PyMC than ours, but the parts that are measured run on this one.
bench: .venv/has-dev .venv/has-bench
	$(BIN)/python -m pip install --quiet --no-deps --constraint constraints.txt pymc-extras
	$(BIN)/python benchmarks/core.py

$(BIN)/python:
	$(if $(PYTHON),,$(error sumout needs Python 3.12 or newer: run make PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv

.venv-oldest/has-dev: pyproject.toml constraints-oldest.txt CMakeLists.txt $(CPP) | $(BIN)/python
	$(BIN)/python -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]' pymc-extras
	touch $@

.venv/has-%: pyproject.toml constraints.txt CMakeLists.txt $(CPP) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
