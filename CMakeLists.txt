cmake_minimum_required(VERSION 3.18...4.0)
project(narrowcast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE native/binding.cpp)

# The same source, once per instruction set. Fused multiply-adds would change the bytes.
function(add_kernels target)
  add_library(kernels_${target} OBJECT native/kernels.cpp)
  target_compile_definitions(kernels_${target} PRIVATE NARROWCAST_TARGET=${target})
  target_compile_options(kernels_${target} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:kernels_${target}>)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
  target_compile_definitions(_native PRIVATE NARROWCAST_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION narrowcast/kernels)
