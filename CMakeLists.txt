cmake_minimum_required(VERSION 3.18...3.31)
project(blocktensor LANGUAGES CXX)

if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use the vector extensions of GCC and Clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

option(BT_SANITIZE "Build with AddressSanitizer, UBSan and assertions, and build tests/native/check.cpp too" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/module.cpp csrc/cache.cpp csrc/checked.cpp csrc/element.cpp csrc/moves.cpp csrc/program.cpp csrc/runtime.cpp
  csrc/sets.cpp csrc/isa/portable.cpp)
# Codes must equal the reference's bit for bit, so the compiler may not fuse a product with a sum.
# Vector lanes past the end of a row hold junk that is never stored, so integers may wrap.
set(BT_FLAGS -Wall -Wextra -ffp-contract=off -fwrapv)
if(BT_SANITIZE)
  # Calling the sanitizer's checks, instead of inlining them, saves a quarter of the time to compile the kernels.
  set(BT_SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND BT_FLAGS ${BT_SANITIZERS} -DBT_DEBUG -Og -g1 --param=asan-instrumentation-with-call-threshold=0
    -Wno-maybe-uninitialized)  # a false alarm where loops are not unrolled
  target_link_options(_native PRIVATE ${BT_SANITIZERS})
endif()
target_compile_options(_native PRIVATE ${BT_FLAGS})

# Only these files get wider instructions. sets.cpp asks the processor before anything calls into them.
include(CheckCXXCompilerFlag)
function(add_instruction_set name source)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" BT_${name})
  if(BT_${name})
    add_library(${name} OBJECT csrc/isa/${source})
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    target_compile_options(${name} PRIVATE ${BT_FLAGS} ${ARGN})
    target_link_libraries(_native PRIVATE ${name})
    target_compile_definitions(_native PRIVATE BT_${name})
    set(BT_SETS ${BT_SETS} ${name} PARENT_SCOPE)
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(AVX2 avx2.cpp -mavx2 -mfma -mf16c -mtune=haswell)
  add_instruction_set(AVX2_VNNI avx2.cpp -mavx2 -mfma -mf16c -mavxvnni -mtune=haswell)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mbmi2 -mprefer-vector-width=512)
  add_instruction_set(AVX512_BW avx512.cpp ${avx512} -mtune=skylake-avx512)
  add_instruction_set(AVX512_VNNI avx512.cpp ${avx512} -mavx512vnni -DBT_WITH_VNNI -mtune=cascadelake)
  add_instruction_set(AVX512 avx512.cpp ${avx512} -mavx512vnni -mavx512vbmi -mavx512bf16 -DBT_WITH_VNNI -DBT_WITH_VBMI
    -mtune=icelake-server)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_instruction_set(NEON neon.cpp -march=armv8.2-a+dotprod)
endif()

if(BT_SANITIZE)
  # The same objects as the extension, without the three that need Python.
  add_executable(check tests/native/check.cpp)
  add_dependencies(check _native)
  target_compile_options(check PRIVATE ${BT_FLAGS})
  target_link_options(check PRIVATE ${BT_SANITIZERS})
  target_link_libraries(check PRIVATE ${BT_SETS}
    "$<FILTER:$<TARGET_OBJECTS:_native>,EXCLUDE,/(module|checked|program)[.]cpp>")
endif()

install(TARGETS _native LIBRARY DESTINATION blocktensor)
