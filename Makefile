# Everything is installed into .venv. TORCH picks another release or build of PyTorch.
TORCH ?= torch
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

# The release in .python-version if it is installed, and otherwise python3. That is resolved outside
# the checkout, where pyenv would insist on the missing release.
PRINT_EXECUTABLE = -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) 2>/dev/null \
	|| (cd / && python3 $(PRINT_EXECUTABLE)))

# The CUDA kernels are compiled only for this machine's GPUs, and not at all without one.
GPU_ARCHITECTURES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| awk '$$1 + 0 >= 7.5 { print $$1 * 10 "-real" }' | sort -u | paste -sd ';')
ifeq ($(GPU_ARCHITECTURES),)
export DEEPEMBED_CUDA ?= 0
else
export CUDAARCHS ?= $(GPU_ARCHITECTURES)
endif

CONFIGURE = cmake -S . -G Ninja -DPython_EXECUTABLE="$$(command -v python)" -DDEEPEMBED_TESTING=ON
# Workers that spun while waiting would take the cores from each other.
PYTEST = OMP_WAIT_POLICY=passive python -m pytest -q -n auto --maxprocesses 4
NATIVE_SOURCES = $(shell find csrc python_tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test-libraries test test-emulated bench lint format sanitize clean

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/bin/python
	python -m pip install --quiet --upgrade 'pip>=25.1'
	python -m pip install --quiet --no-compile '$(TORCH)' --group dev
	@# As an editable install would do, but leaving the build to the incremental target below.
	pwd > "$$(python -c 'import site; print(site.getsitepackages()[0])')/deepembed_ext.pth"
	@# The metadata of the torch.compile backend's entry point.
	cd "$$(python -c 'import site; print(site.getsitepackages()[0])')" \
		&& mkdir -p deepembed_checkout-0.dist-info && cd deepembed_checkout-0.dist-info \
		&& printf 'Metadata-Version: 2.1\nName: deepembed_checkout\nVersion: 0\n' > METADATA \
		&& grep -A1 torch_dynamo_backends "$(CURDIR)/pyproject.toml" \
		| sed 's/project.entry-points.//; s/"//g' > entry_points.txt
	printf '#!/bin/sh\nexec "$$(dirname "$$0")/python" -m deepembed_ext "$$@"\n' > $(VENV)/bin/deepembed
	chmod +x $(VENV)/bin/deepembed
	touch $@

build: $(VENV)/installed
	$(CONFIGURE) -B build/dev --log-level=WARNING
	cmake --build build/dev

demo: build
	deepembed demo

test-libraries: build
	cmake --build build/dev --target test_libraries

test: test-libraries
	$(PYTEST)

test-emulated: test-libraries
	$(PYTEST) -m emulated

bench: build
	deepembed bench

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(NATIVE_SOURCES)
	lint-imports --no-cache
	mypy

format: $(VENV)/installed
	ruff format .
	ruff check --fix .
	clang-format -i $(NATIVE_SOURCES)

# The kernel tests under AddressSanitizer and UBSan, on a copy of the tree. Python never frees
# everything, so leaks are not reported.
SANITIZED = build/sanitize/tree
sanitize: $(VENV)/installed
	DEEPEMBED_CUDA=0 $(CONFIGURE) -B build/sanitize -DDEEPEMBED_SANITIZE=ON \
		-DDEEPEMBED_OUTPUT_DIR="$(abspath $(SANITIZED))/deepembed_ext"
	cmake --build build/sanitize --target all test_libraries
	find pyproject.toml deepembed_ext python_tests -name '*.py' -o -name '*.toml' \
		| tar -cT - | tar -xC $(SANITIZED)
	cd $(SANITIZED) && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) --capture=sys python_tests/parity python_tests/emulator \
		python_tests/training python_tests/test_serving.py $(TESTS)

clean:
	rm -rf build dist deepembed_ext/*.so python_tests/*.so
