PYTHON ?= python3
BIN := .venv/bin
EXAMPLE := examples/digits
TESTS ?= tests
DESTINATIONS := tests/targets/test_destinations.py
# The oldest Python that ptq takes. tflite-runtime has no wheel for a later one.
OLD_PYTHON ?= python3.11
# The newest Python for which LiteRT has a wheel.
NEWEST_PYTHON ?= 3.14
EXTRAS := .[onnx,cbor,dask,litert-lm]
TESTERS := pytest pytest-xdist jsonschema litert-lm-api 'mkdocs<2' onnxruntime opencv-python-headless tflite

.PHONY: demo test test-quick test-tvm test-vela test-qnn test-gpu test-old test-mediapipe test-litert-js
.PHONY: test-arm test-on-arm test-lowest test-newest lint docs site hooks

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

test-arm: .venv/.installed-dev build/arm/.installed
	PTQ_ARM=build/arm $(BIN)/pytest -n auto tests/arm

# Runs ptq itself on 64-bit Arm, which is slow.
test-on-arm: build/arm/.installed
	$(abspath build/arm/root/bin/emulated) -m pytest -n auto -m 'not slow' $(TESTS)

test-mediapipe: .venv/.installed-dev build/mediapipe/.installed
	PTQ_MEDIAPIPE_PYTHON=build/mediapipe/bin/python $(BIN)/pytest -n auto tests/apps $(DESTINATIONS) -k mediapipe

test-litert-js: .venv/.installed-dev build/litert-js/.installed
	PTQ_LITERT_JS=build/litert-js/node_modules/@litertjs/core $(BIN)/pytest -n auto tests/apps $(DESTINATIONS) -k litert_js

test-lowest test-newest: test-%: build/%/.installed
	build/$*/bin/pytest -n auto -m 'not slow' $(TESTS)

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

build/arm/.installed: pyproject.toml tests/arm/counter.c tests/arm/python.sh | $(BIN)/python
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D))/qemu --channel conda-forge 'qemu-execve-aarch64=10'
	micromamba create --yes --quiet --prefix $(abspath $(@D))/root --channel conda-forge --platform linux-aarch64 \
		python=3.11 'sysroot_linux-aarch64>=2.28' libstdcxx
	$(BIN)/python -m pip install --quiet --target $(@D)/root/lib/python3.11/site-packages --upgrade --only-binary :all: \
		--python-version 3.11 $(foreach glibc,17 27 28,--platform manylinux_2_$(glibc)_aarch64) \
		--editable '$(EXTRAS)' $(TESTERS)
	install tests/arm/python.sh $(@D)/root/bin/emulated
	$(CC) -O2 -shared -fPIC -o $(@D)/counter.so tests/arm/counter.c
	touch $@

build/litert-2.14/.installed:
	$(OLD_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet tflite-runtime==2.14.0 'numpy<2'
	touch $@

# Later releases send usage metrics to Google. It needs libEGL and libGLESv2, even without a GPU.
build/mediapipe/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet mediapipe==0.10.35
	touch $@

build/litert-js/.installed:
	npm install --silent --ignore-scripts --no-package-lock --prefix $(@D) @litertjs/core@2.5.3
	touch $@

# The lowest version that pyproject.toml allows of each dependency.
build/lowest/.installed: pyproject.toml
	$(OLD_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable '$(EXTRAS)'
	$(@D)/bin/uv pip freeze --quiet --python $(@D) --exclude-editable > $(@D)/lowest.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) --constraint $(@D)/lowest.txt $(TESTERS)
	touch $@

build/newest/.installed: pyproject.toml
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python=$(NEWEST_PYTHON) pip
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --editable '$(EXTRAS)' $(TESTERS)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
