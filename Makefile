# `make demo` and `make test` work on a fresh Debian 12 machine: each first installs what it lacks.
# PYTHON=/path/to/python uses an existing environment for the tests, instead of making one.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.ONESHELL:
.SILENT:
.NOTPARALLEL:
.PHONY: build demo build-tests test sanitize lint format clean

BUILD := $(CURDIR)/build/release
SANITIZER ?= address
MODEL ?= openai-community/gpt2
PROMPT ?= The meaning of life is
export MODEL PROMPT
# The compiler cache then also serves builds in other folders of the same depth, such as those of scripts/check-packages.
export CCACHE_BASEDIR ?= $(CURDIR)

# Leaves the program at build/release/pellucid.
build:
	scripts/install-packages build
	cmake --preset release --log-level=WARNING -DPELLUCID_BUILD_TESTS=OFF -DPELLUCID_BUILD_PYTHON=OFF >/dev/null
	cmake --build --preset release

demo: build
	printf '\n> %s\n' "$$PROMPT"
	"$(BUILD)/pellucid" generate "$$MODEL" --prompt="$$PROMPT" --max-tokens 40

build-tests:
	scripts/install-packages test
	python=$$(scripts/python-environment)
	vulkan=$$(scripts/vulkan-environment)
	(eval "$$vulkan" && cmake --preset release -DPELLUCID_BUILD_TESTS=ON -DPELLUCID_BUILD_PYTHON=ON \
	  -DPython_EXECUTABLE="$$python" -UPELLUCID_VULKAN_HEADERS -UPELLUCID_SPIRV_HEADERS >/dev/null)
	cmake --build --preset release

# Pellucid looks in VIRTUAL_ENV for NVRTC, which compiles the CUDA kernels also where there is no GPU.
test: build-tests
	python=$$(scripts/python-environment)
	export VIRTUAL_ENV=$$(dirname "$$(dirname "$$python")") PYTHONPATH="$(BUILD)/python"
	export PELLUCID_PROGRAM="$(BUILD)/pellucid"
	eval "$$(scripts/vulkan-environment)"
	ctest --test-dir "$(BUILD)" --output-on-failure --parallel "$$(nproc)"
	"$$python" -m pytest -q -rs

# The C++ tests under the sanitizers of a preset: address, which includes undefined behaviour, or thread.
# A fork takes more locks than the 64 that ThreadSanitizer's deadlock detector can follow, and its child starts threads.
sanitize:
	scripts/install-packages sanitize
	export VIRTUAL_ENV=$$(dirname "$$(dirname "$$(scripts/python-environment)")")
	eval "$$(scripts/vulkan-environment)"
	cmake --preset $(SANITIZER) --log-level=WARNING >/dev/null
	cmake --build build/$(SANITIZER) --target tests/all use_custom_backend custom_kernels
	export LSAN_OPTIONS=suppressions='"$(CURDIR)/tests/foreign-leaks.txt"' UBSAN_OPTIONS=print_stacktrace=1
	export TSAN_OPTIONS=detect_deadlocks=0:die_after_fork=0
	ctest --test-dir build/$(SANITIZER) --output-on-failure --parallel "$$(nproc)"

# The quick checks come first.
lint: build-tests
	scripts/install-packages lint
	python=$$(scripts/python-environment)
	"$$python" scripts/check_layers.py
	"$$python" -m ruff check
	"$$python" -m ruff format --check
	"$$python" -m mypy
	git ls-files -z '*.cpp' '*.h' | xargs -0 clang-format-19 --dry-run --Werror
	git ls-files -z '*.cpp' | xargs -0 -n 1 -P "$$(nproc)" "$$(command -v clang-tidy-19 || echo clang-tidy)" \
	  -p "$(BUILD)" --quiet --extra-arg=-fno-caret-diagnostics --extra-arg=-Wno-unknown-warning-option

format:
	scripts/install-packages lint
	git ls-files -z '*.cpp' '*.h' | xargs -0 clang-format-19 -i
	"$$(scripts/python-environment)" -m ruff format

clean:
	rm -rf build
