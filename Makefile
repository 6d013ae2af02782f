PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
EXTRAS ?= dev
VENV ?= .venv
BIN := $(VENV)/bin
DEMO ?= demo

.PHONY: install demo test lint docs bench cuda

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c "" 2>/dev/null || { \
		echo "$(PYTHON) was not found. Install it with 'uv python install $(PYTHON_VERSION)', 'pyenv install $(PYTHON_VERSION)' or" \
			"your package manager, or name a Python from 3.12 to 3.14: make PYTHON=python3.12" >&2; exit 1; }
	@# venv would keep the links to an earlier interpreter.
	@if [ -f $(VENV)/pyvenv.cfg ]; then rm -f $(BIN)/python*; fi
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --only-binary :all: --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/engine demo "$(DEMO)"

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m engine.cli.reference docs

bench: install
	$(BIN)/python -m benchmarks.table

cuda: install
	$(BIN)/python -m benchmarks.devices
	$(BIN)/pytest -m cuda
	$(BIN)/python -m benchmarks.detector
