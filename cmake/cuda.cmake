# tegula_device for NVIDIA GPUs.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's does not know that nvcc takes C++20.
  string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")
endif()
find_package(CUDAToolkit REQUIRED)

if(NOT TEGULA_ARCHITECTURES)
  set(TEGULA_ARCHITECTURES 80 90)
endif()
list(SORT TEGULA_ARCHITECTURES COMPARE NATURAL)
list(GET TEGULA_ARCHITECTURES 0 oldest)
list(GET TEGULA_ARCHITECTURES -1 newest)
if(NOT TEGULA_ARCHITECTURES MATCHES "^[0-9;]+$" OR oldest LESS 80)
  message(FATAL_ERROR "TEGULA_ARCHITECTURES must list compute capabilities from 80 up, found ${TEGULA_ARCHITECTURES}")
endif()

# Machine code for each architecture, and PTX for those that came after the newest.
list(TRANSFORM TEGULA_ARCHITECTURES REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE portable_code)
list(APPEND portable_code -gencode=arch=compute_${newest},code=compute_${newest})
set(hopper_code -gencode=arch=compute_90a,code=sm_90a)

add_library(tegula_cuda_options INTERFACE)
target_compile_options(tegula_cuda_options INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(tegula_cuda_options INTERFACE tegula_options CUDA::cudart_static)

add_library(tegula_device OBJECT src/runtime/device/cuda.cpp ${portable_sources})
target_link_libraries(tegula_device PUBLIC tegula_cuda_options)
set_property(SOURCE ${portable_sources} PROPERTY COMPILE_OPTIONS ${portable_code})
if(90 IN_LIST TEGULA_ARCHITECTURES)
  set(with_sm90 1)
  target_sources(tegula_device PRIVATE ${hopper_sources})
  set_property(SOURCE ${hopper_sources} PROPERTY COMPILE_OPTIONS ${hopper_code})
  if(TEGULA_RACECHECK)
    set_property(SOURCE ${hopper_sources} PROPERTY COMPILE_DEFINITIONS TEGULA_RACECHECK)
  endif()
endif()

list(JOIN TEGULA_ARCHITECTURES "," capabilities)
set_property(SOURCE src/runtime/device/cuda.cpp PROPERTY COMPILE_DEFINITIONS
  TEGULA_TOOLKIT="${CMAKE_CUDA_COMPILER_VERSION}" TEGULA_CAPABILITIES=${capabilities})
