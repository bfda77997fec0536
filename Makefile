# Each target sets up all it needs in .venv, on top of the active Python's PyTorch if it has one.

PYTHON ?= $(shell PATH="$(OUTER_PATH)" command -v python3)
OUTER_PATH := $(PATH)
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Few of the installed modules are ever imported. Those have to be compiled once, not in each process.
INSTALL := $(VENV)/bin/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK := 1

CPP := $(shell find src include tests examples benchmarks -name '*.[ch]pp')
CORES := $(shell nproc)
# A compiler that reads PyTorch's headers takes about 2 GB.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell awk '/MemAvailable/ \
  {n = int($$2 / 2e6); print (n < 1 ? 1 : n > $(CORES) ? $(CORES) : n)}' /proc/meminfo)

.PHONY: demo test test-cpp test-python test-gpu test-arm64 lint format install clean

demo: install
	$(VENV)/bin/lockstep run -n 2 examples/train_lm.py

test: test-cpp test-python

test-python: install $(VENV)/testing
	$(VENV)/bin/python -m pytest --numprocesses $(CORES) --maxprocesses 4 --dist loadfile

# The layers below PyTorch: once under ASan and UBSan, and once under TSan.
test-cpp: $(VENV)/tools
	@set -e; for sanitizers in address,undefined thread; do \
	  folder=build/$${sanitizers%,*}; \
	  cmake -S . -B $$folder -G Ninja --log-level=WARNING -DCMAKE_CXX_FLAGS=-O1 \
	    -DLOCKSTEP_TORCH=OFF -DLOCKSTEP_TESTS=ON -DLOCKSTEP_SANITIZE=$$sanitizers; \
	  cmake --build $$folder; \
	  $$folder/tests/cpp/lockstep_tests --gtest_brief=1; \
	done

# The same layers, emulated. Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
# qemu-user has no robust futexes, by which a death is seen.
test-arm64: $(VENV)/tools
	cmake -S . -B build/arm64 -G Ninja --log-level=WARNING -DLOCKSTEP_TORCH=OFF -DLOCKSTEP_TESTS=ON \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON \
	  -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest -DBUILD_GMOCK=OFF
	cmake --build build/arm64
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm64/tests/cpp/lockstep_tests --gtest_brief=1 \
	  --gtest_filter=-Board.SeesADeath*

# With the active Python's own PyTorch, pytest and scikit-build-core: nothing is downloaded.
test-gpu: export PYTHONPATH := $(CURDIR)/build/gpu/site
test-gpu: export PATH := $(OUTER_PATH)
test-gpu:
	@if ! $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then \
	  echo "Skipped: $(PYTHON) has no PyTorch that sees a GPU."; exit 0; fi; set -ex; \
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --no-index --upgrade \
	  --target $(PYTHONPATH) --config-settings=build-dir=build/gpu/package .; \
	$(PYTHON) -m pytest tests/gpu; \
	$(PYTHON) -m lockstep run --no-swap --no-tag benchmarks/gpu_steps.py

lint: $(VENV)/linters
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/cmake -S . -B build/tidy -G Ninja --log-level=WARNING -DLOCKSTEP_TESTS=ON -DLOCKSTEP_PYTHON=ON \
	  -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python
	sed -n 's/^ *"file": "\(.*\)",*$$/\1/p' build/tidy/compile_commands.json | grep -v /_deps/ | \
	  xargs -d '\n' -n 1 -P $(CMAKE_BUILD_PARALLEL_LEVEL) clang-tidy -p build/tidy --quiet

format: $(VENV)/linters
	$(VENV)/bin/clang-format -i $(CPP)
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .

install: $(VENV)/installed

$(VENV)/installed: $(VENV)/torch $(CPP) CMakeLists.txt $(wildcard cmake/* python/*/*.py python/*/*/*.py)
	@echo "Building Lockstep. The first time, this takes a few minutes."
	$(INSTALL) --quiet --no-build-isolation --no-deps --config-settings=build-dir=build/package .
	touch $@

$(VENV)/torch: $(VENV)/tools
	$(VENV)/bin/python -c 'import torch' 2>/dev/null || $(INSTALL) torch numpy
	touch $@

$(VENV)/testing: requirements/test.txt | $(VENV)/installed
	$(INSTALL) --quiet -r requirements/test.txt
	touch $@

$(VENV)/linters: $(VENV)/torch requirements/lint.txt
	$(INSTALL) --quiet --ignore-installed -r requirements/lint.txt
	touch $@

# A venv cannot inherit from another venv, so a .pth file adds the active Python's packages.
$(VENV)/tools: requirements/build.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --quiet -r requirements/build.txt
	$(PYTHON) -c 'import importlib.util as u, pathlib; s = u.find_spec("torch"); \
	  print(pathlib.Path(s.origin).parents[1] if s else "")' \
	  > "$$($(VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/active_torch.pth"
	touch $@

clean:
	rm -rf build $(VENV)
