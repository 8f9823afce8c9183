cmake_minimum_required(VERSION 3.18...4.0)
project(narrowcast LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The kernels need GCC or Clang. Set CXX=clang++ and CMAKE_GENERATOR=Ninja.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Each folder of native/ is one extension: a binding, and one source compiled once per instruction set.
function(add_kernels name target)
  add_library(${name}_${target} OBJECT native/${name}/kernels.cpp)
  target_compile_definitions(${name}_${target} PRIVATE NARROWCAST_TARGET=${target})
  # Fused multiply-adds that the compiler chose would make the bytes depend on the processor.
  target_compile_options(${name}_${target} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_sources(_${name} PRIVATE $<TARGET_OBJECTS:${name}_${target}>)
endfunction()

file(GLOB bindings CONFIGURE_DEPENDS native/*/binding.cpp)
foreach(binding ${bindings})
  get_filename_component(folder ${binding} DIRECTORY)
  get_filename_component(name ${folder} NAME)
  nanobind_add_module(_${name} NOMINSIZE NB_DOMAIN narrowcast ${binding})
  add_kernels(${name} baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    add_kernels(${name} avx2 -mavx2 -mfma -mf16c)
    add_kernels(${name} avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
    target_compile_definitions(_${name} PRIVATE NARROWCAST_X86)
  endif()
  install(TARGETS _${name} LIBRARY DESTINATION narrowcast/kernels)
endforeach()
