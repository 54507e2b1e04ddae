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
  csrc/module.cpp csrc/checked.cpp csrc/moves.cpp csrc/runtime.cpp csrc/isa/portable.cpp)
# Codes must equal the reference's bit for bit, so the compiler may not fuse a product with a sum.
# Vector lanes past the end of a row hold junk that is never stored, so integers may wrap.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fwrapv)

# Only these files get wider instructions. module.cpp asks the processor before it calls into them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(_native PRIVATE csrc/isa/avx2.cpp)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mtune=haswell")
  target_compile_definitions(_native PRIVATE BT_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION blocktensor)
