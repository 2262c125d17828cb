# `make run` and `make test` need only Python 3.11 or later and a C++17 compiler; they keep the rest in .venv.
#
#   make run [ARGS=...]     four defenses side by side on a small federation; or with ARGS, fedtd run ARGS
#   make test [ARGS=...]    the tests, on every instruction set and on the CUDA sources through the shim
#   make test-lowest        a quick part of them, on the lowest versions that pyproject.toml allows
#   make sanitize           the native tests under AddressSanitizer and UBSan (Linux, GCC)
#   make lint               ruff, mypy and clang-format
#   make bench              the benchmarks; saves its run in .benchmarks/
#   make gpu-check          on a GPU: tests, compute-sanitizer and benchmarks, into gpu-check.txt
#   make bench-check        fail if a speed ratio has fallen since the saved runs
#   make bench-peers        rounds and time to accuracy against OpenFGL and pfl
#   make wheel              an sdist and a repaired Linux wheel, in dist/
#   make dev                rebuild the extension in place, for the Python that is active

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# Where there is no GPU. PyPI's torch for Linux brings several gigabytes of CUDA libraries.
CPU_TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
# The CUDA kernels take a while to compile, so a checkout builds them only where they can run.
CUDA ?= $(if $(shell command -v nvidia-smi),AUTO,OFF)
SETS ?= native
SHIM ?= ON

BIN := $(abspath $(VENV))/bin
PIP_INSTALL := -m pip install --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP_INSTALL) --quiet
LOWEST := build/lowest
# A link to python/ with no build of its own: the rules below put the extension there.
EDITABLE := -C wheel.cmake=false -C editable.mode=inplace --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile
MOCK_GPU_TESTS := tests/test_on_gpu.py tests/test_doctor.py tests/ops/test_mirror.py
LOWEST_TESTS := tests/data/own tests/data/test_locations.py tests/cli/test_commands.py tests/report/test_build.py \
    tests/defenses/test_attack_matrix.py tests/test_checksums.py -k "not same_counts and not fuzz"

# $(call cpu_torch,python). Your own index comes first, as it may mirror that build. Failing both, PyPI's follows later.
define cpu_torch
	@if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi > /dev/null; then \
	    echo "No GPU found: downloading the CPU build of $(TORCH), about 200 MB."; \
	    $(1) $(PIP_INSTALL) --no-deps "$(TORCH)+cpu" 2> /dev/null || \
	    $(1) $(PIP_INSTALL) --no-deps --retries 1 --index-url $(CPU_TORCH_INDEX) "$(TORCH)" || \
	    echo "That failed, so the CUDA build will be downloaded instead: several gigabytes."; \
	fi
endef

# $(call compile,python,build folder,package folder,CMake options). Ninja cannot join an older make's job server.
define compile
	cmake -S . -B $(2) -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$$(command -v $(1))" \
	    -Dpybind11_DIR="$$($(1) -m pybind11 --cmakedir)" -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$(CURDIR)/$(3)" $(4)
	MAKEFLAGS= cmake --build $(2)
endef

.PHONY: run test test-lowest sanitize lint bench bench-check bench-peers gpu-check bench-gpu wheel dev environment
.PHONY: run-build test-build sanitize-build
run-build test-build sanitize-build wheel: export PATH := $(BIN):$(PATH)

run: $(VENV)/.package run-build
	$(BIN)/fedtd $(if $(ARGS),run $(ARGS),study demo --out build/demo --workers 0 --other-code rerun)

test: environment test-build
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(PYTEST) --dist load --mock-gpu -m gpu $(MOCK_GPU_TESTS))

test-lowest: $(LOWEST)/.installed run-build
	PYTHONPATH=python OMP_NUM_THREADS=1 $(LOWEST)/bin/python -m pytest -q $(or $(ARGS),$(LOWEST_TESTS))

# ASan must load first, and needs libstdc++ beside it to follow exceptions. Python never frees all of its memory.
sanitize: environment sanitize-build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	    $(PYTEST) --extension=$(CURDIR)/build/sanitize --capture=sys -m native $(ARGS)

lint: environment
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

bench: $(VENV)/.bench run-build
	$(BIN)/python -m pytest bench --ignore bench/gpu --benchmark-autosave $(ARGS)

bench-check: $(VENV)/.bench run-build
	$(BIN)/python -m pytest bench --ignore bench/gpu --check-ratios .benchmarks $(ARGS)

# Apart from the environment, and without their requirements, which would bring another torch.
bench-peers: $(VENV)/.bench run-build
	test -d build/peers || $(INSTALL) --no-deps --target build/peers --requirement bench/peers/requirements.txt
	PYTHONPATH=build/peers $(BIN)/python -m bench.real_peers $(ARGS)

gpu-check: $(VENV)/.cupy
	$(BIN)/python bench/gpu/check.py $(ARGS)

bench-gpu: $(VENV)/.cupy
	$(BIN)/python bench/gpu/check.py rounds with_cuda_graph kernels million $(ARGS)

# The wheel is built from the sdist. It leaves libgomp out, to share the one that torch loads.
wheel: $(VENV)/.tools
	$(INSTALL) auditwheel build patchelf
	rm -rf build/dist
	$(BIN)/python -m build --outdir build/dist
	auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

dev:
	$(call compile,$(PYTHON),build/dev,python/fedtd_fast,\
	    -DFEDTD_CUDA=$(CUDA) -DFEDTD_SHIM=$(SHIM) -DFEDTD_INSTRUCTION_SETS="$(SETS)")

run-build: $(VENV)/.tools
	$(call compile,$(BIN)/python,build/venv,python/fedtd_fast,\
	    -DFEDTD_CUDA=$(CUDA) -DFEDTD_SHIM=OFF -DFEDTD_INSTRUCTION_SETS="$(SETS)")

test-build: $(VENV)/.tools
	$(call compile,$(BIN)/python,build/venv,python/fedtd_fast,\
	    -DFEDTD_CUDA=$(CUDA) -DFEDTD_SHIM=ON -DFEDTD_INSTRUCTION_SETS=)

sanitize-build: $(VENV)/.tools
	$(call compile,$(BIN)/python,build/sanitize,build/sanitize,\
	    -DFEDTD_CUDA=OFF -DFEDTD_SHIM=ON -DFEDTD_INSTRUCTION_SETS="$(SETS)" -DFEDTD_SANITIZE=ON)

environment: $(VENV)/.dev

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	@echo "Downloading the build tools into $(VENV): CMake, Ninja and pybind11."
	$(INSTALL) cmake ninja pybind11
	touch $@

$(VENV)/.torch: $(VENV)/.tools
	$(call cpu_torch,$(BIN)/python)
	touch $@

$(VENV)/.package: pyproject.toml $(VENV)/.torch
	@echo "Downloading the libraries in pyproject.toml into $(VENV). With a GPU, torch alone is several gigabytes."
	$(BIN)/python $(PIP_INSTALL) "$(TORCH)" $(EDITABLE) .
	touch $@

# ByzFL checks our aggregation rules. Its own dependencies, torchvision among them, are not needed for that.
# dp-accounting caps attrs below 24, needlessly, and does not import dm-tree for what we use.
$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	@echo "Downloading the libraries in pyproject.toml into $(VENV), with those for tests and linting."
	$(INSTALL) "$(TORCH)" $(EDITABLE) ".[dev]"
	$(INSTALL) --no-deps byzfl==0.0.11 dp-accounting==0.6.0 absl-py
	touch $(VENV)/.package $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) "$(TORCH)" $(EDITABLE) ".[bench]"
	touch $@

$(VENV)/.cupy: $(VENV)/.dev
	$(INSTALL) "cupy-cuda$$($(BIN)/python -c "import torch; print(torch.version.cuda.split('.')[0])")x"
	touch $@

# Each lower bound becomes a pin, but torch's, which TORCH gives.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	sed -nE 's/^    "([a-z0-9-]+)>=([0-9.]+)",$$/\1==\2/p' pyproject.toml > $(LOWEST)/pins.txt
	$(call cpu_torch,$(LOWEST)/bin/python)
	$(LOWEST)/bin/python $(PIP_INSTALL) --quiet "$(TORCH)" --requirement $(LOWEST)/pins.txt hypothesis pytest
	touch $@
