PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
VLLM ?= vllm==0.36.0
CASES ?= int4
BIN := $(VENV)/bin
INSTALLER ?= pip
pip_install := $(BIN)/python -m pip install --quiet --no-compile
uv_install := $(pip_install) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python
INSTALL := $($(INSTALLER)_install) --constraint constraints.txt
# Python then compiles only the modules that it imports, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm stress lint bench

demo: $(VENV)/.installed
	$(BIN)/qmm demo

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 12 --dist worksteal

# vLLM pins its own torch, Triton and CuTe DSL, so it gets an environment of its own.
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/pytest --numprocesses 2 --dist worksteal tests/vllm

stress: $(VENV)/.installed
	$(BIN)/python -m tests.stress $(STRESS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(INSTALL) --editable '.[bench]'
	set -f; $(BIN)/python -m bench matmul --case $(CASES)

$(VLLM_VENV)/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet uv
	$(VLLM_VENV)/bin/uv pip install --quiet --python $(VLLM_VENV)/bin/python '$(VLLM)' --editable '.[cute,test]'
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[cute,dev]'
	touch $@
