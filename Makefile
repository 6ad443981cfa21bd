PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
EXTRAS ?= dev
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: setup test acceptance conformance lint demo benchmark

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -rfEs

acceptance: setup
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -rfEs -m acceptance

conformance:
	$(MAKE) setup EXTRAS=$(EXTRAS),conformance
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -rfEs -m conformance

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	$(BIN)/tapwise demo

benchmark: setup
	$(BIN)/python -m benchmarks.kernels
