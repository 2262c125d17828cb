PYTHON ?= python3
SETS ?= avx2
SHIM ?= OFF

.PHONY: dev
dev:
	cmake -S . -B build/dev -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$$(command -v $(PYTHON)) \
	    -Dpybind11_DIR=$$($(PYTHON) -m pybind11 --cmakedir) -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/python/fedtd_fast \
	    -DFEDTD_CUDA=OFF -DFEDTD_SHIM=$(SHIM) -DFEDTD_INSTRUCTION_SETS="$(SETS)"
	cmake --build build/dev -j 2
