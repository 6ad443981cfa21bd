PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
EXTRAS ?= dev
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)

DEVICE ?= cpu
KIT := .device-kit
KIT_SITE := build/device-kit
COMMA := ,
SPACE := $() $()

.PHONY: setup bytecode test acceptance conformance lint docs demo benchmark device-check device-kit

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@

# The tests start hundreds of processes. Where Python may write no bytecode, each would compile the source again.
bytecode: setup
	$(BIN)/python -m compileall -q lowering export server clients

test: bytecode
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -rfEs

acceptance: bytecode
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -rfEs -m acceptance

conformance:
	$(MAKE) setup EXTRAS=$(EXTRAS),conformance
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -rfEs -m conformance

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/typer tapwise.cli utils docs --name tapwise --title "Command reference" --output docs/commands.md
	$(BIN)/python -m benchmarks.chart

demo: setup
	$(BIN)/tapwise demo

benchmark: setup
	$(BIN)/python -m benchmarks.kernels

device-kit: setup
	$(BIN)/python -m benchmarks.device_check.kit $(KIT)

# With a kit and no environment of Tapwise's own, the machine's Python runs this checkout on the kit's wheels.
device-check:
ifeq ($(if $(wildcard $(VENV)),,$(wildcard $(KIT))),)
	$(MAKE) setup EXTRAS=$(EXTRAS)$(if $(filter-out cpu,$(DEVICE)),$(COMMA)$(DEVICE))
	$(BIN)/python -m benchmarks.device_check $(DEVICE) $(CHECK_OPTIONS)
else
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target $(KIT_SITE) $(KIT)/*.whl
	TAPWISE_CPU_KERNELS=xla PYTHONPATH=$(subst $(SPACE),:,$(abspath . lowering export server clients $(KIT_SITE))) \
		$(PYTHON) -m benchmarks.device_check $(DEVICE) $(CHECK_OPTIONS)
endif
