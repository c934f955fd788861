# Each target sets up what it needs (see tools/python.sh). ARGS go to pytest, the benchmark or the tuner.
.PHONY: build demo test test-gpu test-cpu test-rtx4090 test-install sanitize sanitize-gpu sanitize-emulator coverage amd cuda lint bench tune
.NOTPARALLEL:

python_with = $$(bash tools/python.sh build $(1))
PYTHON := $(call python_with)
TESTER := $(call python_with,test)
ON_GPU := $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
# The tests of the build in build/$(1), on all cores.
test_build = PYTHONPATH=build/$(1) OMP_NUM_THREADS=1 $(TESTER) -m pytest -q -n auto --maxprocesses 8
# Dry runs on each of a vendor's cards, under any PyTorch.
TEST_PLANS := -m pytest -q -p without_gpu -n auto --maxprocesses 8 tests/test_plans.py

build:
	$(PYTHON) -m tools.build

# Without a GPU it runs on the CPU, for which no kernel need be compiled.
demo:
	if $(ON_GPU) || [ "$$HIPGRAD_TARGET" ]; then $(PYTHON) -m tools.build && PYTHONPATH=python $(PYTHON) -m hipgrad; \
	else $(PYTHON) -m tools.build cpu && PYTHONPATH=build/cpu $(PYTHON) -m hipgrad; fi

test:
	@if $(ON_GPU); then $(MAKE) test-gpu; else $(MAKE) test-cpu test-gfx906 test-gfx950 test-gfx1201 test-gfx1100 test-sm90 test-gfx942; fi

test-gpu: build
	PYTHONPATH=python $(TESTER) -m pytest -q -n 4 --dist loadgroup $(ARGS)

# Runs the code and the plans of an RTX 4090 on a larger NVIDIA card.
test-rtx4090:
	TORCH_CUDA_ARCH_LIST=8.0+PTX $(PYTHON) -m tools.build cuda
	PYTHONPATH=build/cuda $(TESTER) -m pytest -q -n 4 --dist loadgroup --card RTX4090 $(ARGS)

test-install: TESTER := $(call python_with,test installers)
test-install:
	$(PYTHON) -m tools.build cpu
	$(call test_build,cpu) tests/test_install.py --installs $(ARGS)

test-cpu:
	$(PYTHON) -m tools.build cpu
	$(call test_build,cpu) $(ARGS)

# An emulated architecture, such as gfx942 or sm90.
test-%:
	$(PYTHON) -m tools.build emulate-$*
	$(call test_build,emulate-$*) $(FILES) $(or $(ARGS),$(ONLY))

# What lies above the kernels is the same as on gfx942. Without ARGS, the other architectures run
# only each strategy's cases.
test-gfx1100 test-sm90: FILES := $(wildcard $(patsubst %,tests/test_%*.py,distance softmax masked cross linear elementwise reorder gemm knn kernel engine tuning))
test-gfx1100 test-sm90: ONLY := -k "strategy or medium_tiles or large_tiles or test_gemm_boxes or test_gemm_parts or tile_gradients or half_types or every_kind_of_cell or engine"
# Only their matrix instructions, or the lack of them, set these apart from the three above.
MATRIX_TESTS := test-gfx950 test-gfx1201 test-gfx1030 test-gfx906 test-sm89
$(MATRIX_TESTS): FILES := tests/test_gemm.py tests/test_gemm_boxes.py tests/test_gemm_parts.py tests/test_gemm_tile_gradients.py tests/test_distance_gram.py tests/test_knn.py tests/test_knn_stages.py tests/test_linear_cross_entropy.py tests/test_engine.py
$(MATRIX_TESTS): ONLY := -k "(strategy and not linear) or runs_of_tiles or medium_tiles or every_kind_of_cell or engine"

sanitize:
	@if $(ON_GPU); then $(MAKE) sanitize-gpu; else $(MAKE) sanitize-emulator; fi

# Without the caching allocator, each tensor's bounds are the allocation's.
sanitize-gpu: build
	for tool in memcheck racecheck; do \
	  PYTHONPATH=python PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
	    --error-exitcode 1 --kernel-name kns=hipgrad $(TESTER) -m pytest -q tests/test_every_strategy.py --once $(ARGS) || exit; \
	done

sanitize-emulator:
	$(PYTHON) -m tools.build emulate-gfx942 --sanitize
	python=$(TESTER) && PYTHONPATH=build/emulate-gfx942-sanitized \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 \
	  $$python -m pytest -q --capture=sys tests/test_every_strategy.py --once $(ARGS)

# Lists the branches of the routes and of the autograd rules that no test takes.
coverage:
	$(PYTHON) -m tools.build emulate-gfx942 --coverage
	find build/emulate-gfx942-coverage -name '*.gcda' -delete
	$(call test_build,emulate-gfx942-coverage) $(ARGS)
	$(call python_with,coverage) -m gcovr build/emulate-gfx942-coverage --filter 'csrc/.*(rout|autograd|masked).*cpp' --txt-metric branch \
	  --exclude-throw-branches --exclude-unreachable-branches

# The assembled toolchain's HIP runtime needs the C++ library that came with it, and PyTorch would
# load the system's first.
amd: TOOLCHAIN := $(or $(HIPGRAD_AMD_TOOLCHAIN),build/amd-toolchain)
amd:
	$(PYTHON) -m tools.build rocm
	python=$(TESTER) && LD_PRELOAD=$$(ls $(TOOLCHAIN)/clang/lib/libstdc++.so.6 2>/dev/null) \
	  PYTHONPATH=build/rocm:tests $$python $(TEST_PLANS)
	$(PYTHON) -m tools.amd_report

cuda:
	$(PYTHON) -m tools.build cuda
	PYTHONPATH=build/cuda:tests $(TESTER) $(TEST_PLANS)

lint:
	$(call python_with,lint) -m tools.lint $(ARGS)

bench: build
	$(call python_with,bench) benchmarks/run.py $(ARGS)

tune: build
	$(call python_with,bench) benchmarks/tune.py $(ARGS)
