PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint bench cuda

demo: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks

# Runs in the current environment, with whichever GPU builds of the frameworks it has.
cuda:
	BRIDGES_SKIP_MISSING=1 $(PYTHON) -m pytest -q -n 8 -m cuda
	$(PYTHON) -m benchmarks.cuda

# --no-deps: the list is complete, and tf_keras would pull in full TensorFlow over tensorflow-cpu.
$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
