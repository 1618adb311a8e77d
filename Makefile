# Each target sets up what it needs: a virtual environment in .venv, and one incremental build in build/.
PYTHON ?= python3
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

CXX_FILES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# $(call configure,ON) adds the tests, which need GoogleTest. Switching rebuilds nothing.
configure = cmake -S . -B build -G Ninja --log-level=WARNING -DTEGULA_PYTHON=ON -DTEGULA_TESTS=$(1) \
	-DPython_EXECUTABLE=$(abspath $(VENV))/bin/python $(CMAKE_ARGS)

.PHONY: demo bench test lint format library wheel clean
.NOTPARALLEL:

demo: library
	tegula demo

bench: library
	tegula bench

test: $(VENV)/run.stamp $(VENV)/test.stamp
	$(call configure,ON)
	cmake --build build
	ctest --test-dir build --output-on-failure
	pytest

lint: $(VENV)/run.stamp $(VENV)/lint.stamp
	@clang-format --dry-run --Werror $(CXX_FILES) && echo "clang-format: ok"
	ruff format --check
	ruff check
	mypy
	$(call configure,ON)
	python tools/tidy.py

format: $(VENV)/lint.stamp
	@clang-format -i $(CXX_FILES)
	ruff format

library: $(VENV)/run.stamp
	$(call configure,OFF)
	cmake --build build --target tegula_native

wheel: $(VENV)/pip.stamp
	pip wheel --no-deps --wheel-dir dist .

clean:
	rm -rf build dist python/tegula/_native.so

$(VENV)/pip.stamp:
	$(PYTHON) -m venv $(VENV)
	pip install --quiet 'pip>=25.1'
	touch $@

# The package is installed in place, without its library: a link leads to the one in build/.
$(VENV)/run.stamp: pyproject.toml $(VENV)/pip.stamp
	pip install --group run --editable . -C wheel.cmake=false
	touch $@

$(VENV)/%.stamp: pyproject.toml $(VENV)/pip.stamp
	pip install --group $*
	touch $@

library test: python/tegula/_native.so
python/tegula/_native.so:
	ln -sf ../../build/_native.so $@
