# tegula_device: the GPU kernels and the device queries that go with them; without nvcc, only the queries.
file(GLOB gpu_sources CONFIGURE_DEPENDS src/*/*.cu)

if(NOT TEGULA_CUDA)
  add_library(tegula_device OBJECT src/runtime/device/none.cpp)
  target_link_libraries(tegula_device PUBLIC tegula_options)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's does not know that nvcc takes C++20.
  string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")
endif()
find_package(CUDAToolkit REQUIRED)

add_library(tegula_cuda_options INTERFACE)
target_compile_options(tegula_cuda_options INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a>)
target_link_libraries(tegula_cuda_options INTERFACE tegula_options CUDA::cudart_static)

add_library(tegula_device OBJECT src/runtime/device/cuda.cpp ${gpu_sources})
target_link_libraries(tegula_device PUBLIC tegula_cuda_options)
set_property(SOURCE src/runtime/device/cuda.cpp PROPERTY COMPILE_DEFINITIONS
  TEGULA_GPU_BUILD="CUDA ${CMAKE_CUDA_COMPILER_VERSION} for sm_90a")
