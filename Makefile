PYTHON ?= python3
VENV ?= .venv
# The release that the tests and figures were made with. covey itself accepts others: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.covey
	$(BIN)/covey train navigation --video demo.mp4

test: $(VENV)/.covey-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/.covey-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.covey: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.covey-dev: $(VENV)/.covey
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
