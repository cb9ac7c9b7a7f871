PYTHON ?= python3
BIN = .venv/bin
DEV = .venv/dev.installed

.PHONY: demo test test-core test-long coverage lint docs bench

# TensorFlow and Keras's h5py have no build for Python 3.15 yet.
test test-long coverage lint docs bench: PYTHON = python$(shell cat .python-version)

demo: .venv-demo/demo.installed
	.venv-demo/bin/python examples/breast_cancer.py

test: $(DEV)
	$(BIN)/python -m pytest -n 2

test-core: .venv-core/test-core.installed
	.venv-core/bin/python -m pytest tests/core

test-long: $(DEV) .venv-tensorflow/test-tensorflow.installed .venv-deepspeed/test-deepspeed.installed
	SCENARIOS=1000 $(BIN)/python -m pytest -n 2 tests/adapters/*/test_scenarios*.py
	KERAS_BACKEND=tensorflow .venv-tensorflow/bin/python -m pytest -n 2 tests/adapters/keras
	.venv-deepspeed/bin/python -m pytest tests/deepspeed

coverage: $(DEV)
	$(BIN)/python -m pytest -n 2 --cov --cov-report=term --cov-report=html:build/coverage

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

docs: $(DEV)
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

bench: $(DEV)
	$(BIN)/python -m benchmarks.speed

$(DEV): EXTRAS = [keras,lightning,transformers,safetensors,tensorboard,plot,remote]
.venv-demo/demo.installed: EXTRAS = [plot]
.venv-tensorflow/test-tensorflow.installed: EXTRAS = [keras,plot,remote]
.venv-deepspeed/test-deepspeed.installed: EXTRAS = [lightning,transformers]

# VENV/GROUP.installed: a virtual environment with this checkout, its EXTRAS and one dependency group.
%.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".$(EXTRAS)" --group $(*F)
	touch $@
