cmake_minimum_required(VERSION 3.18...3.31)
project(blocktensor LANGUAGES CXX)

if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use the vector extensions of GCC and Clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/module.cpp csrc/checked.cpp csrc/element.cpp csrc/moves.cpp csrc/runtime.cpp csrc/sets.cpp csrc/isa/portable.cpp)
# Codes must equal the reference's bit for bit, so the compiler may not fuse a product with a sum.
# Vector lanes past the end of a row hold junk that is never stored, so integers may wrap.
set(BT_FLAGS -Wall -Wextra -ffp-contract=off -fwrapv)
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
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(AVX2 avx2.cpp -mavx2 -mfma -mf16c -mtune=haswell)
  add_instruction_set(AVX2_VNNI avx2.cpp -mavx2 -mfma -mf16c -mavxvnni -mtune=haswell)
  add_instruction_set(AVX512 avx512.cpp -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512vnni -mavx512bf16
    -mfma -mf16c -mbmi2 -mtune=icelake-server -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_instruction_set(NEON neon.cpp -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION blocktensor)
