# Each target sets up .venv first. The README gives the same steps as plain commands.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test test-cuda lint

demo: $(VENV)/.installed
	$(BIN)/h3core demo

quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 -m quick

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2

test-cuda: $(VENV)/.installed-dev
	$(BIN)/python -m tests.cuda

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ $(VENV)/.installed
