PYTHON ?= python3
SCALE ?= quick
# Set BIN to use an environment of your own, such as BIN=$CONDA_PREFIX/bin.
BIN ?= .venv/bin
INSTALLED := $(if $(filter .venv/bin,$(BIN)),.venv/installed)
PYTEST := $(BIN)/pytest -n 2 --dist worksteal --doctest-modules cbmlib tests

.PHONY: reproduce check test lint lab publish tune benchmark gpu-check

reproduce: $(INSTALLED)
	$(BIN)/cbmlib reproduce --scale $(SCALE) $(ARGS)

check: lint
	$(PYTEST) -m 'not slow'

test: lint
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# tools/lab turns autosave off, so that only saving a notebook replaces its committed outputs.
lab: $(INSTALLED)
	$(BIN)/jupyter-lab --notebook-dir . --FileContentsManager.preferred_dir notebooks \
		--LabApp.app_settings_dir tools/lab $(ARGS)

publish: $(INSTALLED)
	$(BIN)/python -m tools.publish $(ARGS)

tune: $(INSTALLED)
	$(BIN)/python -m tools.tune

benchmark: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[benchmark]'
	$(BIN)/python -m tools.speed $(ARGS)

# This needs no .venv, so that it runs on a host without a network.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

gpu-check:
	$(GPU_PYTHON) -m tools.gpu $(ARGS)

# pip would compile on one core. Some packages hold files for other Pythons, which do not compile.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11, 4) or sys.exit("cbmlib needs Python 3.11.4 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	.venv/bin/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
