# Checks of the C++ kernels that Python cannot make by itself. Run them from the root of the repository:
#   make -j2 -C tests/native headers     compiles each header by itself
#   make -j2 -C tests/native neon        runs check.cpp under qemu; needs g++-aarch64-linux-gnu and qemu-user
#   make -j2 -C tests/native avx512      runs check.cpp through SIMDe; needs libsimde-dev, and a processor with AVX2
#   make -j2 -C tests/native sanitized   runs check.cpp and some Python tests under AddressSanitizer and UBSan
ROUNDS ?= 400
PYTHON ?= ../../.venv/bin/python
OUT := ../../build/native
VPATH := ../../csrc ../../csrc/isa
OWN_HEADERS := $(wildcard ../../csrc/*.h ../../csrc/*/*.h)
HEADERS := $(OWN_HEADERS) $(wildcard emulated/*.h)
FLAGS := -std=c++17 -Og -ffp-contract=off -fwrapv -Wno-psabi -DBT_DEBUG
COMMON := check element runtime sets portable
AVX2 := -mavx2 -mfma -mf16c
WIDEST := -DBT_WITH_VNNI -DBT_WITH_VBMI
AVX512 := $(AVX2) -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512vnni -mavx512bf16 $(WIDEST)
NEON := -march=armv8.2-a+dotprod

.PHONY: headers neon avx512 emulated sanitized sanitized-build sanitized-check sanitized-python

# Each header by itself. That of an instruction set needs a compiler for its architecture.

ARCHITECTURE := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine)))
FOREIGN := $(if $(filter x86_64,$(ARCHITECTURE)),,%/avx2.h %/avx512.h) $(if $(filter aarch64 arm64,$(ARCHITECTURE)),,%/neon.h)
headers: $(patsubst ../../csrc/%,alone/%,$(filter-out $(FOREIGN),$(OWN_HEADERS)))

alone/isa/avx2.h: SET := $(AVX2)
alone/isa/avx512.h: SET := $(AVX512)
alone/isa/neon.h: SET := $(NEON)
alone/checked.h alone/program.h: SET = $(shell $(PYTHON) -c "import nanobind, sysconfig; \
	print('-isystem', nanobind.include_dir(), '-isystem', sysconfig.get_path('include'))")
alone/%: ../../csrc/%
	echo '#include "$<"' | $(CXX) $(FLAGS) $(SET) -fsyntax-only -x c++ -

# Emulated instruction sets. The target `emulated` only builds them.

emulated: $(OUT)/neon/check $(OUT)/avx512/check
neon: $(OUT)/neon/check
	qemu-aarch64 $< $(ROUNDS)
avx512: $(OUT)/avx512/check
	$< $(ROUNDS)

$(OUT)/neon/%: CXX := aarch64-linux-gnu-g++
$(OUT)/neon/%: MODE := -DBT_NEON -static
$(OUT)/neon/neon.o: SET := $(NEON)
$(OUT)/neon/check: $(patsubst %,$(OUT)/neon/%.o,$(COMMON) neon)

$(OUT)/avx512/%: MODE := -DBT_EMULATED_AVX512
$(OUT)/avx512/avx512.o: SET := $(AVX2) $(WIDEST) -Iemulated -O0
$(OUT)/avx512/check: $(patsubst %,$(OUT)/avx512/%.o,$(COMMON) avx512)

$(OUT)/%/check:
	$(CXX) $(MODE) $^ -o $@

define objects
$(OUT)/$(1)/%.o: %.cpp $(HEADERS)
	@mkdir -p $$(@D)
	$$(CXX) $$(FLAGS) $$(MODE) $$(SET) -c $$< -o $$@
endef
$(foreach mode,neon avx512,$(eval $(call objects,$(mode))))

# Sanitizers, on Linux with GCC. CMake builds the extension and check.cpp from the same object files, so every source of
# the extension is covered and none is compiled twice. The two VNNI sets are left out to save time: they have no source
# of their own, and avx512 runs the same loops.

SANITIZED := $(OUT)/sanitized
CMAKE = $(PYTHON) -m cmake

sanitized: sanitized-python sanitized-check
sanitized-build:
	$(CMAKE) -S ../.. -B $(SANITIZED) -G "Unix Makefiles" --log-level=WARNING -DBT_SANITIZE=ON \
		-DBT_AVX2_VNNI=0 -DBT_AVX512_VNNI=0 -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER=$(CXX) -DCMAKE_RULE_MESSAGES=OFF \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" \
		-Dnanobind_DIR="$$($(PYTHON) -m nanobind --cmake_dir)"
	$(MAKE) -C $(SANITIZED)
sanitized-check: sanitized-build
	$(SANITIZED)/check $(ROUNDS)
# Python is not built with the sanitizer, so its runtime must be loaded first, and the C++ library with it for the sake
# of exceptions. Python and torch leave memory allocated at exit on purpose; check.cpp looks for leaks in the kernels.
sanitized-python: sanitized-build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 $(PYTHON) sanitized.py $(SANITIZED)
