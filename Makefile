# `make demo` and `make test` set everything up first. See README.md.
PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
PACKAGES := g++ cmake ninja-build ccache pkgconf python3-venv python3-dev nlohmann-json3-dev libfmt-dev \
	libcli11-dev libdlpack-dev libxxhash-dev zlib1g-dev libgtest-dev libgmock-dev librapidcheck-dev
CPP_FILES := $(shell find src include python tests examples -name '*.[ch]' -o -name '*.[ch]pp')
SOURCES := $(shell find src include python/bindings cmake tests/cpp -type f) CMakeLists.txt pyproject.toml
export PATH := $(CURDIR)/$(BIN):$(PATH)
install_packages = dpkg -s $(1) >/dev/null 2>&1 || \
	{ $(SUDO) apt-get update && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y $(1); }

.PHONY: setup demo wheel test-newest test-oldest-transformers test-quantizers test test-gpu test-cpu-levels test-arm test-cases test-operators test-random \
	test-models test-sanitized test-slow fuzz lint format bench bench-cpu bench-compile

setup: build/installed

build/system-packages: Makefile
	$(call install_packages,$(PACKAGES))
	mkdir -p build && touch $@

.venv/ready: requirements-dev.txt constraints.txt | build/system-packages
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -c constraints.txt
	touch $@

# One build serves the package, the program and the C++ tests.
build/installed: .venv/ready $(SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=build/release \
		-Ccmake.define.FLYBACK_TESTS=ON -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache
	touch $@

demo: setup
	$(BIN)/python -m examples.demo

# The reports' pages are tested in it. Only Debian packages it, and elsewhere those tests skip.
build/browser: | build/system-packages
	command -v chromium >/dev/null || ! grep -qx ID=debian /etc/os-release || \
		{ $(SUDO) apt-get update && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends chromium; }
	touch $@

# conda-forge's compiler builds against glibc 2.28. This needs micromamba.
MACHINE := $(shell uname -m)
PLATFORM := linux-$(MACHINE:x86_64=64)
build/toolchain:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge \
		gxx_impl_$(PLATFORM)=14 sysroot_$(PLATFORM)=2.28 python=3.11 pip auditwheel patchelf

wheel: build/toolchain
	rm -rf build/wheel/raw
	CXX=$(CURDIR)/build/toolchain/bin/$(MACHINE)-conda-linux-gnu-g++ LDFLAGS=-static-libstdc++ \
		build/toolchain/bin/pip wheel --quiet --no-deps --wheel-dir build/wheel/raw . \
		-Cbuild-dir=build/wheel -Cwheel.py-api=cp311 -Ccmake.define.FLYBACK_FETCH=ON
	PATH=$(CURDIR)/build/toolchain/bin:$$PATH auditwheel repair --only-plat \
		--plat manylinux_2_28_$(MACHINE) --wheel-dir dist build/wheel/raw/*.whl

# Test workers share the cores, so idle OpenMP threads must not spin. Huge pages spare the compilers
# most of their page faults, which are slow in a virtual machine.
test: export OMP_WAIT_POLICY = passive
test lint: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

test: setup build/browser
	build/release/flyback_tests --gtest_brief=1
	$(BIN)/pytest --quiet --numprocesses=auto

test-gpu: setup
	$(BIN)/pytest --quiet --numprocesses=auto -m cuda

test-cpu-levels: setup
	for level in portable avx2 avx512 amx_emulated; do \
		$(BIN)/pytest --quiet --numprocesses=auto -m "not cuda" --cpu-level $$level tests/codegen/test_kernels.py \
			tests/whole/test_workloads.py tests/codegen/test_convolutions.py tests/rewrite/test_formats.py || exit; \
	done

test-arm: setup
	$(call install_packages,g++-aarch64-linux-gnu qemu-user)
	cmake -S . -B build/arm -G Ninja --toolchain cmake/aarch64.cmake -DFLYBACK_COMPILER=OFF \
		-DCMAKE_BUILD_TYPE=Release -DCMAKE_UNITY_BUILD=ON
	cmake --build build/arm --target serve flyback_api
	$(BIN)/pytest --quiet --numprocesses=auto tests/slow/test_arm.py

# The case that is left out compares a call in training mode with one in evaluation mode, so eager
# PyTorch fails it too. tests/backend/test_frozen_writes.py covers its fault.
test-cases: setup
	$(BIN)/pytest --quiet --numprocesses=auto --all-cases tests/whole/test_cases.py tests/cases/faults.py \
		--deselect tests/cases/faults.py::test_frozen_statistics_follow_training_mode

test-operators: setup
	$(BIN)/python -m tests.opinfo --workers $$(nproc) --page docs/opinfo.md

test-random: setup
	$(BIN)/python -m tests.random_programs --workers $$(nproc)

# In an environment of its own, with nothing of PyTorch's or Hugging Face's pinned.
test-newest: | build/system-packages
	$(PYTHON) -m venv build/newest
	grep -Ev '^(torch|transformers|diffusers|timm)' constraints.txt > build/newest/constraints.txt
	build/newest/bin/pip install --quiet --upgrade -r requirements-dev.txt -c build/newest/constraints.txt
	build/newest/bin/pip install --quiet --no-deps --force-reinstall . -Cbuild-dir=build/newest/build
	PATH=$(CURDIR)/build/newest/bin:$$PATH pytest --quiet --numprocesses=auto

test-oldest-transformers: setup
	$(BIN)/pip install --quiet --upgrade --target build/oldest transformers==5.17.0
	PYTHONPATH=build/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest --quiet \
		tests/language/test_transformers.py tests/language/test_checkpoints.py tests/language/test_chat.py

test-quantizers: setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/quantizers -c constraints.txt \
		auto-gptq autoawq bitsandbytes compressed-tensors loguru
	PYTHONPATH=build/quantizers $(BIN)/pytest --quiet --numprocesses=auto tests/slow/test_quantizers.py

test-models: setup
	$(BIN)/pytest --quiet --full-size tests/whole/test_models.py

test-sanitized: build/system-packages
	cmake -S . -B build/sanitized -G Ninja -DFLYBACK_TESTS=ON -DFLYBACK_SANITIZE=ON
	cmake --build build/sanitized --target flyback_tests
	build/sanitized/flyback_tests

test-slow: setup
	$(call install_packages,strace)
	$(BIN)/pytest --quiet tests/slow --ignore tests/slow/test_arm.py --ignore tests/slow/test_quantizers.py

fuzz: setup
	$(call install_packages,clang-19 libclang-rt-19-dev)
	CC=clang-19 CXX=clang++-19 cmake -S . -B build/fuzz -G Ninja -DFLYBACK_TESTS=ON \
		-DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
	cmake --build build/fuzz --target fuzzers
	$(BIN)/python -m tests.fuzz.run build/fuzz

lint: setup
	$(BIN)/ruff format --check --quiet
	$(BIN)/ruff check --quiet
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/run-clang-tidy.py -quiet -hide-progress -p build/release -source-filter '(?!.*/site-packages/)' \
		-extra-arg=-w -extra-arg=-fno-caret-diagnostics

format: .venv/ready
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format --quiet
	@$(BIN)/clang-format -i $(CPP_FILES)

bench: setup
	$(BIN)/python -m benchmarks.workloads
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.low_bit
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.convolutions
	$(BIN)/python -m benchmarks.vision
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.generation
	$(BIN)/python -m benchmarks.diffusion
	$(BIN)/python -m benchmarks.sizes
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.fresh_inputs

bench-cpu: setup
	$(BIN)/python -m benchmarks.cpu

bench-compile: setup
	$(BIN)/python -m benchmarks.compiling
