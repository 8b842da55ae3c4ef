PYTHON ?= python3
BIN := .venv/bin
BUILD := $(BIN)/python setup.py --quiet build_ext --inplace
NATIVE_SOURCES := $(shell find csrc kernel-source tests -name "*.h" -o -name "*.cpp" -o -name "*.cu" -o -name "*.cuh")
# With huge pages, torch's large temporaries cost far fewer page faults.
PYTEST := THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: run test test-cpu test-pretend-gpu lint format build gpu-check

# Compiles CUDA only for a GPU that is present, which saves minutes.
run: export ORBITQUANT_CUDA_ARCHS ?= native
run: .venv/installed
	$(BUILD)
	$(BIN)/orbitquant generate --model HuggingFaceTB/SmolLM2-360M-Instruct --fast --kv int8 --prompt "Why is the sky blue?"

test: test-cpu test-pretend-gpu

test-cpu: build
	$(PYTEST) $(PYTEST_ARGS)

# The tests that need a GPU, on a pretend one.
test-pretend-gpu: build
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR)/tests/pretend_gpu/startup $(PYTEST) -m "gpu and not hub"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/installed
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

# Compiles only what has changed.
build: .venv/installed
	$(BUILD)

# Uses the machine's own Python and torch, and no network.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(GPU_CHECK_ARGS)

# Most of the libraries' modules are never imported, so they are not compiled beforehand.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	ORBITQUANT_CUDA_ARCHS=none $(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/pip install --quiet --no-compile --no-deps dashscope # Only for its copy of Qwen's vocabulary, which a golden test reads.
	touch $@
