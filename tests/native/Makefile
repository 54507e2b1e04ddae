# The kernels where Python cannot run them. Each target builds check.cpp in one way, and runs it. From the root:
#   make -j2 -C tests/native neon        needs g++-aarch64-linux-gnu and qemu-user
#   make -j2 -C tests/native avx512      needs libsimde-dev, and a processor with AVX2
#   make -j2 -C tests/native sanitized   AddressSanitizer and UBSan, on each set that this x86 processor has
ROUNDS ?= 400
OUT := ../../build/native
VPATH := ../../csrc ../../csrc/isa
HEADERS := $(wildcard ../../csrc/*.h ../../csrc/*/*.h emulated/*.h)
FLAGS := -std=c++17 -Og -ffp-contract=off -fwrapv -Wno-psabi -DBT_DEBUG
COMMON := check element runtime sets portable
AVX2 := -mavx2 -mfma -mf16c
SANITIZE := -g1 -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: neon avx512 sanitized emulated
neon: $(OUT)/neon/check
	qemu-aarch64 $< $(ROUNDS)
avx512 sanitized: %: $(OUT)/%/check
	$< $(ROUNDS)

# Only builds them.
emulated: $(OUT)/neon/check $(OUT)/avx512/check

$(OUT)/neon/%: CXX := aarch64-linux-gnu-g++
$(OUT)/neon/%: MODE := -DBT_NEON -static
$(OUT)/neon/neon.o: SET := -march=armv8.2-a+dotprod
$(OUT)/neon/check: $(patsubst %,$(OUT)/neon/%.o,$(COMMON) neon)

$(OUT)/avx512/%: MODE := -DBT_EMULATED_AVX512
$(OUT)/avx512/avx512.o: SET := $(AVX2) -Iemulated -O0
$(OUT)/avx512/check: $(patsubst %,$(OUT)/avx512/%.o,$(COMMON) avx512)

$(OUT)/sanitized/%: MODE := -DBT_AVX2 -DBT_AVX512 $(SANITIZE)
$(OUT)/sanitized/avx2.o: SET := $(AVX2)
$(OUT)/sanitized/avx512.o: SET := $(AVX2) -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512vnni -mavx512bf16
$(OUT)/sanitized/check: $(patsubst %,$(OUT)/sanitized/%.o,$(COMMON) avx2 avx512)

$(OUT)/%/check:
	$(CXX) $(MODE) $^ -o $@

define objects
$(OUT)/$(1)/%.o: %.cpp $(HEADERS)
	@mkdir -p $$(@D)
	$$(CXX) $$(FLAGS) $$(MODE) $$(SET) -c $$< -o $$@
endef
$(foreach mode,neon avx512 sanitized,$(eval $(call objects,$(mode))))

PYTHON ?= ../../.venv/bin/python
OWN_HEADERS := $(wildcard ../../csrc/*.h ../../csrc/*/*.h)
AVX512 := $(AVX2) -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512vnni -mavx512bf16
NEON := -march=armv8.2-a+dotprod

.PHONY: headers
# Each header by itself. That of an instruction set needs a compiler for its architecture.

ARCHITECTURE := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine)))
FOREIGN := $(if $(filter x86_64,$(ARCHITECTURE)),,%/avx2.h %/avx512.h) $(if $(filter aarch64 arm64,$(ARCHITECTURE)),,%/neon.h)
headers: $(patsubst ../../csrc/%,alone/%,$(filter-out $(FOREIGN),$(OWN_HEADERS)))

alone/isa/avx2.h: SET := $(AVX2)
alone/isa/avx512.h: SET := $(AVX512)
alone/isa/neon.h: SET := $(NEON)
alone/checked.h: SET = $(shell $(PYTHON) -c "import nanobind, sysconfig; \
	print('-isystem', nanobind.include_dir(), '-isystem', sysconfig.get_path('include'))")
alone/%: ../../csrc/%
	echo '#include "$<"' | $(CXX) $(FLAGS) $(SET) -fsyntax-only -x c++ -
