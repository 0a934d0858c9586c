PYTHON ?= python3
VENV ?= .venv
# The release that the tests and figures were made with. covey itself accepts others: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
SITE := -c 'import site; print(site.getsitepackages()[0])'

.PHONY: demo test test-offline test-benchmarl lint

demo: $(VENV)/.covey
	$(BIN)/covey train navigation --video demo.mp4

test: $(VENV)/.covey-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-offline: $(VENV)/ray/.covey
	tests/support/offline.sh $(VENV)/ray/bin/python -m pytest tests/offline tests/adapters/test_single_agent.py

test-benchmarl: $(VENV)/benchmarl/.covey
	$(VENV)/benchmarl/bin/python -m pytest tests/adapters/test_benchmarl.py tests/adapters/test_torchrl_host.py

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

# RLlib pins an older Gymnasium, and BenchMARL an older TorchRL. So each gets an environment of its own on top of the
# other, which tests covey with those releases too.
$(VENV)/ray/.covey: PEER = "ray[rllib,train]>=2.61"
$(VENV)/benchmarl/.covey: PEER = "benchmarl>=1.5.2" "$(TORCH)"
$(VENV)/ray/.covey $(VENV)/benchmarl/.covey: $(VENV)/.covey-dev
	$(PYTHON) -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" >"$$($(@D)/bin/python $(SITE))/dev.pth"
	$(@D)/bin/python -m pip install --quiet $(PEER)
	touch $@
