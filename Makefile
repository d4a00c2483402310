# The front door. Each target installs what it needs and is missing, and says so.
#
#   make           the libraries and the command, in build/release
#   make llama     llama.cpp's server, CLI and benchmark with nibblas inside, in build/llama/bin
#   make demo      quantize and multiply a dense layer and a MoE layer
#   make check     the everyday loop: the native C tests, and the linters on what changed
#   make test      everything: linters, C tests, sanitizers, Python tests
#   make bench     compare with other libraries; ARGS=--help lists the options
#   make stress    the long runs: races, random cases, version floors, loaders, fuzzing
#   make gpu-check test and time the CUDA back end on a card; installs nothing
#   make lint      the linters and type checks alone
#   make format    format all C, CUDA and Python
#   make install   into PREFIX

PREFIX ?= /usr/local
PYTHON ?= python3
# For `make llama`: a checkout in place of the pinned source, and more options for its CMake.
LLAMA_CPP ?= build/llama/src
LLAMA_ARGS ?=

NIBBLAS := build/release/cli/nibblas
BIN := .venv/bin
# Without bytecode on disk, every process would compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE
RUN_PYTHON := PYTHONPATH=build/release/python NIBBLAS_COMMAND=$(abspath $(NIBBLAS)) $(BIN)/python
SWEEP := NIBBLAS_STRESS=1 OMP_NUM_THREADS=1 NIBBLAS_COMMAND=$(abspath $(NIBBLAS))
WITH_PYTHON := -DNIBBLAS_PYTHON=ON -DNIBBLAS_BENCH=ON -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
               -DNIBBLAS_LLAMA_CPP=build/llama/src
CUDA_SAMPLE = $(if $(shell command -v nvidia-smi),OFF,ON)
WITH_TESTS = -DNIBBLAS_TESTS=ON -DNIBBLAS_EXAMPLES=ON -DNIBBLAS_WERROR=ON \
             -DNIBBLAS_CUDA_SAMPLE=$(CUDA_SAMPLE)
C_FILES = $(shell find bench cli examples fuzz include integrations python src tests \
                      -name '*.[ch]' -o -name '*.cu' -o -name '*.cpp')
TIDIED = $(C_FILES)
GPU_FILES := bench/gpu/% tests/cuda/%
CUTLASS := .venv/cutlass/cutlass_library/source/include
ARM_FILES := $(wildcard $(addprefix src/cpu/tiers/,dotprod_*.c i8mm_*.c neon_*.c))
SIMDE := .venv/simde/include
JOBS := $(shell nproc)
LLAMA_PROGRAMS := llama-server llama-cli llama-bench llama-perplexity llama-quantize llama-imatrix

.PHONY: all demo check test test-quick test-c test-sanitize test-races test-tiers test-python \
        stress bench gpu-check lint format \
        install clean build-packages test-packages configure configure-tests configure-sanitize \
        build-tests build-sanitize build-races test-floors test-loaders \
        llama llama-source build-quick-llama test-llama
ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:
endif

all: configure
	cmake --build --preset release

configure: build-packages
	cmake --preset release --log-level=WARNING -DNIBBLAS_CUDA_SAMPLE=OFF

demo: configure
	cmake --build --preset release --target nibblas_cli
	$(NIBBLAS) bench --format mxfp4 --rows 1,16,512
	$(NIBBLAS) bench --format mxfp4 --experts 16 --top-k 4 --rows 1,64

# Without the last option, llama.cpp would download whichever chat page is newest.
llama: build-packages $(if $(filter build/llama/src,$(LLAMA_CPP)),llama-source)
	cmake --preset release --log-level=WARNING -DNIBBLAS_LLAMA_CPP="$(LLAMA_CPP)"
	cmake --build --preset release --target nibblas_ggml
	cmake -S "$(LLAMA_CPP)" -B build/llama/build -G Ninja --log-level=WARNING \
	    -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
	    -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF $(LLAMA_ARGS)
	cmake --build build/llama/build --parallel $(JOBS) --target $(LLAMA_PROGRAMS)
	@install -D --target-directory build/llama/bin build/release/libggml-nibblas.so
	@for name in $(LLAMA_PROGRAMS); do install integrations/ggml/launch.sh build/llama/bin/$$name; done
	@printf '\nTo serve a model:\n    build/llama/bin/llama-server -m MODEL.gguf\n'

install: all
	cmake --install build/release --prefix $(PREFIX)

CALIBRATION_PEERS := llama .venv/llama.installed .venv/llmcompressor/installed
bench: build-packages llama-source .venv/bench.installed \
       $(if $(filter calibration,$(ARGS)),$(CALIBRATION_PEERS))
	cmake --preset release --log-level=WARNING $(WITH_PYTHON)
	cmake --build --preset release --target nibblas_python nibblas_bench nibblas_cli
	$(RUN_PYTHON) -m bench $(ARGS)

# Nothing may be installed here, so the Python package is tested only if the machine has its needs.
# A failed test does not keep the timings from being printed. Only this card's code is compiled.
gpu-check: export CUDAARCHS ?= $(if $(filter 9.0,$(shell nvidia-smi --format=csv,noheader \
                                    --query-gpu=compute_cap)),90a-real,80)
gpu-check:
	nvidia-smi --list-gpus
	$(PYTHON) -c 'import ml_dtypes, pytest, safetensors, torch; torch.cuda.init()' && \
	    cmake --preset gpu --log-level=WARNING -DNIBBLAS_CHECKPOINT=ON -DNIBBLAS_PYTHON=ON \
	        -DPython_EXECUTABLE="$$(command -v $(PYTHON))" || \
	    { echo "Leaving out the Python tests, for the reason above"; \
	      cmake --preset gpu --log-level=WARNING -DNIBBLAS_PYTHON=OFF; }
	cmake --build --preset gpu
	ctest --preset gpu --parallel $(JOBS); tested=$$?; \
	    ! grep -q '^NIBBLAS_PYTHON:BOOL=ON' build/gpu/CMakeCache.txt || \
	        PYTHONPATH=build/gpu/python $(PYTHON) -m bench.gpu.host || tested=1; \
	    $(PYTHON) -m bench.gpu build/gpu/tests/cuda/gpu_measure $(ARGS) \
	        --json build/gpu/timings.json && exit $$tested
	[ -n "$(ARGS)" ] || { export PYTHONPATH=build/gpu/python; ! $(PYTHON) -c 'import nibblas.hf' || \
	    $(PYTHON) -m bench.gpu.generation; }

clean:
	rm -rf build

# ---- Tests -------------------------------------------------------------------------------------

# Only clang-tidy is too slow to read every file.
check: TIDIED = $(filter $(shell scripts/changed-sources.sh build/release),$(C_FILES))
check: test-quick lint

# Leaves out the tests that install the library or build it again.
test-quick: build-tests
	ctest --preset release --parallel $(JOBS) --label-exclude packaging

# Installing goes first, and alone. Then two stages run at a time, since each has serial stretches.
test: test-packages llama-source .venv/lint.installed .venv/test.installed .venv/cutlass.installed
	OMP_WAIT_POLICY=passive $(MAKE) --jobs=2 --output-sync=line --no-print-directory \
	    lint test-sanitize test-python test-c test-tiers test-races

test-c: build-tests
	ctest --preset release --parallel $(JOBS)
	$(NIBBLAS) check --format q4_k,iq4_xs,nf4,int3-g64,mxfp8

test-sanitize: build-sanitize
	ctest --preset sanitize --parallel $(JOBS)
	build/sanitize/cli/nibblas check --format mxfp4,nvfp4,uint4-g128,uint8-g64-offset,fp8-block,bf16

test-races: build-races
	ctest --preset races

# Only the long runs simulate the x86 tiers that this CPU may lack.
SIMULATED = $(if $(NIBBLAS_STRESS),$(SIMDE))
test-tiers: build-tests $(SIMULATED)
	tests/tiers/run.sh build/release build/tiers $(abspath $(SIMULATED))

# The benchmark's tests come alone, since they wait for every thread pool to fall asleep.
test-python: build-tests build-sanitize build-quick-llama .venv/test.installed
	$(RUN_PYTHON) -m pytest tests/bench
	OMP_WAIT_POLICY=passive $(RUN_PYTHON) -m pytest --ignore tests/bench -n $(JOBS) --dist loadfile
	PYTHONPATH=build/release/python tests/python/emulate.sh $(BIN)/python build/sanitize

stress: CUDA_SAMPLE = OFF
stress: build-tests build-sanitize build-races .venv/test.installed
	cmake --build --preset release --target crowded_speed
	taskset --cpu-list 0,1 build/release/tests/stress/crowded_speed
	ctest --preset stress --parallel $(JOBS)
	$(NIBBLAS) check
	NIBBLAS_STRESS=1 $(RUN_PYTHON) -m pytest --capture=no tests/stress
	NIBBLAS_STRESS=1 $(MAKE) --no-print-directory CUDA_SAMPLE=OFF test-tiers
	$(MAKE) --no-print-directory CUDA_SAMPLE=OFF test-floors test-loaders test-llama
	NIBBLAS_STRESS=1 ctest --preset races --verbose
	NIBBLAS_STRESS=1 ctest --preset sanitize --parallel $(JOBS) --tests-regex emulated_
	fuzz/run.sh 600

# The tests of the llama.cpp back end again, on an optimized llama.cpp and with a real model.
test-llama: llama build-tests .venv/test.installed .venv/llama.installed
	NIBBLAS_STRESS=1 LLAMA_CPP_LIB_PATH=$(abspath build/llama/build/bin) \
	    $(RUN_PYTHON) -m pytest --capture=no tests/llama tests/wheel

# The oldest packages that pyproject.toml allows, in an environment of their own.
test-floors: build-tests | $(BIN)/uv
	PYTHONPATH=build/release/python scripts/test-floors.sh $(BIN) .venv/floors

# Every type of model through each output, and back into transformers and vLLM. GPTQModel and vLLM
# each want other packages than the tests do, and so get an environment of their own.
test-loaders: build-tests .venv/test.installed .venv/gptq/installed .venv/vllm/installed
	$(SWEEP) $(BIN)/pytest -n $(JOBS) tests/sweep
	$(SWEEP) NIBBLAS_STRESS_OUTPUTS=gptq .venv/gptq/bin/pytest -n $(JOBS) tests/sweep/test_in_transformers.py
	$(SWEEP) .venv/vllm/bin/pytest -n $(JOBS) tests/sweep/vllm_checks.py

# bench/engines/ggml.c needs ggml's headers, which only `make bench` installs. The kernels are
# linted as the emulator compiles them.
lint: configure-tests configure-sanitize .venv/test.installed build/lint/omp.h build/lint/sanitizer
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/check_includes.py
	@echo clang-tidy
	@echo $(filter-out bench/engines/ggml.c $(GPU_FILES) $(ARM_FILES),$(filter %.c,$(TIDIED))) | \
	    xargs -r ls -S | xargs -r -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/release \
	    --extra-arg=-isystem$(abspath build/lint)
	@printf '%s\n' $(filter $(ARM_FILES) src/runtime/system.c,$(TIDIED)) | \
	    xargs -I FILE -P $(JOBS) $(BIN)/clang-tidy --quiet FILE -- --target=aarch64-linux-gnu \
	    -march=armv8.2-a+dotprod+i8mm -Wall -Wextra -Isrc -Iinclude
	@grep -oP '"file": "\K.*/(cuda|gpu)/[^"]*' build/sanitize/compile_commands.json | \
	    grep -Fx -e '' $(addprefix -e $(CURDIR)/,$(TIDIED)) | \
	    xargs -r -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/sanitize \
	    --extra-arg=-isystem$(abspath build/lint) --extra-arg=-Wno-unused-command-line-argument

# clang-tidy comes with no omp.h. This is gcc's, less an attribute that clang cannot parse.
build/lint/omp.h: | build-packages
	@mkdir -p $(@D)
	@sed 's/__malloc__ *(omp_free)/__malloc__/' "$$(gcc -print-file-name=include/omp.h)" >$@

build/lint/sanitizer: | build/lint/omp.h
	@ln -sfn "$$(gcc -print-file-name=include/sanitizer)" $@

format: .venv/lint.installed
	@$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

configure-tests: test-packages llama-source .venv/lint.installed
	cmake --preset release --log-level=WARNING $(WITH_PYTHON) $(WITH_TESTS)

configure-sanitize: test-packages .venv/cutlass.installed
	cmake --preset sanitize --log-level=WARNING -DNIBBLAS_WERROR=ON \
	    -DNIBBLAS_CUTLASS_INCLUDE=$(abspath $(CUTLASS))

build-tests: configure-tests
	cmake --build --preset release

build-sanitize: configure-sanitize
	cmake --build --preset sanitize

# Only libllama, and unoptimized, which is enough for tiny models and much quicker to compile.
build-quick-llama: build-packages llama-source
	cmake -S build/llama/src -B build/llama/quick -G Ninja --log-level=WARNING \
	    -DCMAKE_BUILD_TYPE=Quick -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF \
	    -DLLAMA_ALL_WARNINGS=OFF -DGGML_LLAMAFILE=OFF -DGGML_CPU_REPACK=OFF \
	    -DCMAKE_PROJECT_llama.cpp_INCLUDE="$(CURDIR)/tests/llama/quick.cmake"
	cmake --build build/llama/quick --parallel $(JOBS) --target llama

build-races: test-packages
	cmake --preset races --log-level=WARNING
	cmake --build --preset races

# ---- Set-up ------------------------------------------------------------------------------------

build-packages:
	@scripts/install-packages.sh build-essential cmake ninja-build libjson-c-dev libpcre2-dev

test-packages: build-packages
	@scripts/install-packages.sh git libcmocka-dev pkgconf gcc-aarch64-linux-gnu \
	    libc6-dev-arm64-cross qemu-user

$(BIN)/uv:
	@scripts/install-packages.sh python3-dev python3-venv ca-certificates
	@echo "Making .venv, and installing uv into it"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint scripts/pins.txt uv

llama-source: | $(BIN)/uv
	@scripts/fetch-llama-cpp.sh $(BIN)/python build/llama

# Only its C++ headers are used, to check the emulator against.
.venv/cutlass.installed: scripts/pins.txt | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target .venv/cutlass \
	    --constraints scripts/pins.txt nvidia-cutlass
	@touch $@

# Debian's lacks too much of AVX-512.
$(SIMDE): | $(BIN)/uv
	@command -v micromamba >/dev/null || \
	    { echo "Install micromamba: it fetches SIMDe, to test the tiers that this CPU lacks"; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge simde=0.8.2

# Installs one dependency group of pyproject.toml. llama.cpp builds faster without its vision tools.
.venv/%.installed: pyproject.toml scripts/pins.txt scripts/excluded.txt | $(BIN)/uv
	@echo "Installing the Python packages for '$*' into .venv"
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/uv pip install --python $(BIN)/python --group $* \
	    --constraints scripts/pins.txt --excludes scripts/excluded.txt
	@touch $@

# llmcompressor allows only older versions than the pinned ones.
.venv/%/installed: PINNED = transformers|accelerate|pytest
.venv/llmcompressor/installed: PINNED = pytest
.venv/%/installed: pyproject.toml scripts/pins.txt | $(BIN)/uv
	@echo "Installing the Python packages for '$*' into $(@D)"
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	grep -E '^($(PINNED))' scripts/pins.txt | \
	    $(BIN)/uv pip install --quiet --python $(@D) --group $* --constraints /dev/stdin
	@touch $@
