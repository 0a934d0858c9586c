PYTHON ?= python3
VENV ?= .venv
# The release that the tests and figures were made with, where it has a wheel. For the newest: make demo TORCH=torch
TORCH ?= $(shell $(BIN)/python -c 'import sys; print("torch==2.13.0" if sys.version_info < (3, 15) else "torch")')
# Where pip gets torch from, such as PyTorch's index of CPU builds.
TORCH_INDEX ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
SITE := -c 'import site; print(site.getsitepackages()[0])'
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
# A set-up that was interrupted can leave no pip, and an upgrade of the system no Python.
REPAIR := $(shell { $(BIN)/python $(NEW_ENOUGH) && $(PIP) --version; } >/dev/null 2>&1 || echo venv)

.PHONY: demo test test-slow test-offline test-benchmarl test-jax test-paper test-windows lint docs venv

demo: $(VENV)/.covey
	$(BIN)/python -m covey train navigation --video demo.mp4

test: $(VENV)/.covey-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.covey-dev
	$(PYTEST) -m slow

test-offline: $(VENV)/ray/.covey
	tests/support/offline.sh $(VENV)/ray/bin/python -m pytest tests/offline tests/adapters/test_single_agent.py

test-benchmarl: $(VENV)/benchmarl/.covey
	$(VENV)/benchmarl/bin/python -m pytest tests/adapters/test_benchmarl.py tests/adapters/test_torchrl_host.py

test-jax: $(VENV)/jax/.covey
	JAX_PLATFORMS=cpu $(VENV)/jax/bin/python -m pytest tests/jax

test-paper: $(VENV)/marl-eval/.covey
	@pdflatex --version >/dev/null || { echo "This needs pdflatex and booktabs, as in texlive-latex-recommended" >&2; exit 1; }
	$(VENV)/marl-eval/bin/python -c "import marl_eval.plotting_tools.plotting"
	$(VENV)/marl-eval/bin/python -m pytest tests/paper

test-windows: $(REPAIR)
	TORCH="$(TORCH)" tools/windows.sh $(VENV)/windows -m pytest --numprocesses 2 --dist worksteal -m "not slow" $(TESTS)

lint: $(VENV)/.covey-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python tools/function_lengths.py src
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.covey-docs
	$(BIN)/python tools/gather_manual.py
	$(BIN)/python -m zensical build --clean --strict
	@echo "To read it, run this and open http://localhost:8000: $(PYTHON) -m http.server --bind localhost --directory build/site"

# Only a folder that is a virtual environment, and whose Python is gone or too old, is emptied.
venv:
	@if $(BIN)/python $(NEW_ENOUGH) 2>/dev/null; then $(BIN)/python -m ensurepip; \
	elif $(PYTHON) $(NEW_ENOUGH); then $(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV); \
	else echo "covey needs Python 3.11 or later, but $(PYTHON) says: $$($(PYTHON) --version 2>&1)" >&2; \
	     echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; fi

$(VENV)/.torch: $(REPAIR)
	@$(PIP) show torch >/dev/null 2>&1 || { \
	    if [ "$$(uname)" = Linux ] && [ -z "$(TORCH_INDEX)" ]; then \
	        echo "torch's default build for Linux includes CUDA: about 3 GB to download, and 6 GB on disk."; \
	        echo "Without an NVIDIA GPU, the CPU build will do, at about 200 MB. To get that, press Ctrl-C, copy the"; \
	        echo "--index-url that https://pytorch.org/get-started/locally/ shows for CPU, and run:"; \
	        echo "    make $(MAKECMDGOALS) TORCH_INDEX=THAT_URL"; \
	    fi; \
	    $(PIP) install $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)") "$(TORCH)"; }
	@touch $@

$(VENV)/.covey: $(VENV)/.torch pyproject.toml
	$(PIP) install --editable .
	@touch $@

$(VENV)/.covey-dev $(VENV)/.covey-docs: $(VENV)/.covey-%: $(VENV)/.torch pyproject.toml
	$(PIP) install --editable ".[$*]"
	@touch $@

# RLlib and JaxMARL pin an older Gymnasium, and BenchMARL an older TorchRL. So each gets an environment of its own on
# top of the other, which tests covey with those releases too.
$(VENV)/ray/.covey: PEER = "ray[rllib,train]>=2.61"
$(VENV)/benchmarl/.covey: PEER = "benchmarl>=1.5.2" "$(TORCH)"
$(VENV)/jax/.covey: PEER = "jaxmarl==0.2.0" "pgx>=2.6"
# marl-eval pins a pandas that has no wheel for these Pythons, so it is installed without what it asks for.
$(VENV)/marl-eval/.covey: PEER = "rliable==1.2.0" "pandas<3" colorama colorcet
$(VENV)/marl-eval/.covey: BARE = "id-marl-eval==0.0.4"
$(VENV)/ray/.covey $(VENV)/benchmarl/.covey $(VENV)/jax/.covey $(VENV)/marl-eval/.covey: $(VENV)/.covey-dev
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" >"$$($(@D)/bin/python $(SITE))/dev.pth"
	$(@D)/bin/python -m pip install $(PEER)
	$(if $(BARE),$(@D)/bin/python -m pip install --no-deps $(BARE))
	@touch $@
