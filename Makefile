# Each target first installs what it needs into .venv. PYTHON must be 3.12 or newer.
PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12,\
	$(shell $(name) -c 'import sys; sys.version_info >= (3, 12) and print(sys.executable)' 2>/dev/null)))
BIN := .venv/bin
CPP := $(wildcard src/sumout/_execute/native/cpp/* src/sumout/pymc/_sampling/*.cc)

.PHONY: demo test fuzz test-oldest sanitize lint docs plots bench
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

# The native executor's tests, on a copy of the package that is built with the address and undefined-behaviour
# sanitizers and with warnings as errors. Python is not built with them, so their runtime is preloaded.
sanitize: .venv/has-dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-C cmake.define.SUMOUT_SANITIZE=ON -C cmake.define.SUMOUT_STRICT=ON -C install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0 PYTHONPATH=build/sanitized \
		$(BIN)/pytest -n 2 --capture=sys tests/execute/native tests/pymc/test_gradients.py \
		-k 'not xla and not only_the_cpu and not number_of_threads'

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

# Rewrites the outputs and the plots that these pages show.
plots: .venv/has-dev
	MPLBACKEND=agg $(BIN)/python docs/rerun.py docs/tutorial.md docs/gallery.md

# pymc-extras declares an older PyMC than ours, but the parts that are measured run on this one.
bench: .venv/has-dev .venv/has-bench
	$(BIN)/python -m pip install --quiet --no-deps --constraint constraints.txt pymc-extras
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/structured.py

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
