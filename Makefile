PYTHON ?= python3
VENV ?= .venv
# The release that the tests and figures were made with. covey itself accepts others: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
SITE := -c 'import site; print(site.getsitepackages()[0])'

.PHONY: demo test test-offline lint

demo: $(VENV)/.covey
	$(BIN)/covey train navigation --video demo.mp4

test: $(VENV)/.covey-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-offline: $(VENV)/ray/.covey
	tests/support/offline.sh $(VENV)/ray/bin/python -m pytest tests/offline tests/adapters/test_single_agent.py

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

# RLlib pins an older Gymnasium, so it gets an environment of its own on top of the other. That tests covey with it too.
$(VENV)/ray/.covey: $(VENV)/.covey-dev
	$(PYTHON) -m venv $(VENV)/ray
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" >"$$($(VENV)/ray/bin/python $(SITE))/dev.pth"
	$(VENV)/ray/bin/python -m pip install --quiet "ray[rllib,train]>=2.61"
	touch $@
