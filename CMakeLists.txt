cmake_minimum_required(VERSION 3.25)
project(tegula VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(found_nvcc ON)
endif()
option(TEGULA_CUDA "Build the GPU kernels" ${found_nvcc})
option(TEGULA_PYTHON "Build the Python module" OFF)
option(TEGULA_TESTS "Build the tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)

# What every source of the project compiles with.
add_library(tegula_options INTERFACE)
target_include_directories(tegula_options INTERFACE include src)
target_compile_options(tegula_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -fno-math-errno>)

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/library.cmake)
if(TEGULA_PYTHON)
  include(cmake/python.cmake)
endif()
if(TEGULA_TESTS)
  enable_testing()
  include(cmake/emulator.cmake)
  add_subdirectory(tests/cpp)
endif()
