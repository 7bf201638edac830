PYTHON ?= python3
VENV ?= .venv
CASES ?= int4
BIN := $(VENV)/bin
INSTALLER ?= pip
pip_install := $(BIN)/python -m pip install --quiet --no-compile
uv_install := $(pip_install) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python
INSTALL := $($(INSTALLER)_install) --constraint constraints.txt
# Python then compiles only the modules that it imports, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test stress lint bench

demo: $(VENV)/.installed
	$(BIN)/qmm demo

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 12 --dist worksteal

stress: $(VENV)/.installed
	$(BIN)/python -m tests.stress $(STRESS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(INSTALL) --editable '.[bench]'
	set -f; $(BIN)/python -m bench matmul --case $(CASES)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[cute,dev]'
	touch $@
