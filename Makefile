PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# A command to run the product and its tests under, such as a sandbox. Installing never uses it.
WRAP ?=
CONTRACT_TESTS = tests/test_private_apis.py tests/sweeps/execution/test_ray_compat.py tests/slimcore/yolo
PIP_INSTALL = $(VENV)/bin/python -m pip install --quiet --no-compile
# The install compiles nothing, so a module's first import must keep its bytecode for the next process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install upgrade demo test test-fast lint FORCE

install: $(VENV)/.installed

# This runs every time, and modifies pyvenv.cfg only when it creates the environment.
$(VENV)/pyvenv.cfg: FORCE
	@$(PYTHON) infra/create_venv.py $(VENV)

# pip comes first because the one bundled with Python may lack --build-constraint.
$(VENV)/.installed: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt
	$(PIP_INSTALL) --constraint constraints.txt pip
	$(PIP_INSTALL) --constraint constraints.txt --build-constraint constraints.txt --editable '.[dev]'
	touch $@

# If a step fails, no tracked file has changed, and `make install` restores the pinned versions.
upgrade: $(VENV)/pyvenv.cfg
	rm -f $(VENV)/.installed
	$(PIP_INSTALL) --upgrade pip packaging
	$(VENV)/bin/python infra/pin_versions.py list-uncapped > $(VENV)/uncapped-requirements.txt
	$(PIP_INSTALL) --upgrade --upgrade-strategy eager --no-warn-conflicts --requirement $(VENV)/uncapped-requirements.txt
	$(PIP_INSTALL) --no-deps --editable .
	$(WRAP) $(VENV)/bin/python -m pytest $(CONTRACT_TESTS)
	$(VENV)/bin/python infra/pin_versions.py write-pins
	$(MAKE) install

demo: install
	$(WRAP) $(VENV)/bin/slimsweep demo

# Each test is in exactly one tier.
test: test-fast
	$(WRAP) $(VENV)/bin/python -m pytest -n2 -m slow --durations=25

test-fast: install
	$(WRAP) $(VENV)/bin/python -m pytest -n2 --fast

lint: install
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
