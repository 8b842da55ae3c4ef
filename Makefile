PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint build gpu-check

run: build
	$(BIN)/orbitquant generate --model HuggingFaceTB/SmolLM2-360M-Instruct --fast --kv int8 --prompt "Why is the sky blue?"

test: build
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup $(PYTEST_ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Compiles only what has changed.
build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

# Uses the machine's own Python and torch, and no network.
gpu-check:
	$(PYTHON) tools/gpu_check.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	ORBITQUANT_CUDA_ARCHS=none $(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
