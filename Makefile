PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-fabric lint format setup

demo: $(VENV)/.product
	$(BIN)/dppfl run examples/demo.toml

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not fabric" $(PYTEST_ARGS)

test-fabric: setup
	$(BIN)/pytest -m fabric --require fabric $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p dppfl
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

setup: $(VENV)/.development

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
