PYTHON ?= python3
BIN := .venv/bin
EXAMPLE := examples/digits
DESTINATIONS := tests/targets/test_destinations.py
# tflite-runtime has no wheel for a later Python.
OLD_PYTHON ?= python3.11

.PHONY: demo test test-quick test-tvm test-vela test-qnn test-gpu test-old lint docs site hooks

demo: .venv/.installed
	mkdir -p build
	$(BIN)/ptq apply int8-static $(EXAMPLE)/model.tflite --data $(EXAMPLE)/calibration.npz -o build/digits.int8.tflite

# Under PYTHONDONTWRITEBYTECODE, every child process would compile the source again.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q ptq algorithms
	$(BIN)/pytest -n auto

test-quick: .venv/.installed-dev
	$(BIN)/pytest -n auto -m 'not slow'

test-tvm: .venv/.installed-dev .venv/.installed-tvm
	$(BIN)/pytest tests/targets -k tvm

test-vela: .venv/.installed-dev
	PTQ_VELA_VARIATIONS=60 $(BIN)/pytest -n auto tests/targets/test_ethos.py

test-qnn: .venv/.installed-dev .venv/.installed-qnn
	$(BIN)/pytest -n auto $(DESTINATIONS) -k test_qnn

test-gpu: .venv/.installed-dev build/vulkan/.installed
	PTQ_VULKAN=build/vulkan $(BIN)/pytest -n auto $(DESTINATIONS) -k test_gpu

test-old: .venv/.installed-dev build/litert-2.14/.installed
	PTQ_OLD_PYTHON=build/litert-2.14/bin/python $(BIN)/pytest -n auto $(DESTINATIONS) -k test_old

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python docs/make_operators.py > docs/operators.md

site: .venv/.installed-dev
	$(BIN)/mkdocs build --strict --site-dir build/site

hooks: .venv/.installed-dev
	$(BIN)/pre-commit install

build/vulkan/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge 'mesa-lavapipe>=26' libvulkan-loader
	touch $@

build/litert-2.14/.installed:
	$(OLD_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet tflite-runtime==2.14.0 'numpy<2'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
