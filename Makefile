PYTHON ?= python3
BIN := .venv/bin
EXAMPLE := examples/digits

.PHONY: demo test test-tvm lint docs

demo: .venv/.installed
	mkdir -p build
	$(BIN)/ptq apply int8-static $(EXAMPLE)/model.tflite --data $(EXAMPLE)/calibration.npz -o build/digits.int8.tflite

test: .venv/.installed-dev
	$(BIN)/pytest -n auto

test-tvm: .venv/.installed-dev .venv/.installed-tvm
	$(BIN)/pytest tests/targets -k tvm

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

docs: .venv/.installed
	$(BIN)/python docs/make_operators.py > docs/operators.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
