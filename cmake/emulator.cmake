# The host target: GPU sources compiled by the host compiler, for tests only. It needs no nvcc.
add_library(tegula_host_options INTERFACE)
target_link_libraries(tegula_host_options INTERFACE tegula_options)
target_compile_options(tegula_host_options INTERFACE
  -O2 -march=native -fno-strict-aliasing -fvisibility-inlines-hidden -Wno-maybe-uninitialized)

# Adds .cu files to a target as C++. A source has one language in a directory, so each is included by a stub.
function(tegula_add_host_sources target)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    set(stub ${PROJECT_BINARY_DIR}/host/${name}.cpp)
    cmake_path(GET stub PARENT_PATH folder)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${folder})
    file(CONFIGURE OUTPUT ${stub} CONTENT "#include \"${source}\"\n")
    target_sources(${target} PRIVATE ${stub})
  endforeach()
  target_link_libraries(${target} PRIVATE tegula_host_options)
endfunction()

if(NOT TEGULA_PYTHON)
  return()
endif()

# _emulated.so: a twin of _native.so, in which CPU tensors lie on an emulated GPU.
add_library(tegula_emulated MODULE src/runtime/device/emulated.cpp src/bindings/emulated/controls.cpp)
tegula_add_host_sources(tegula_emulated ${gpu_sources})
target_link_libraries(tegula_emulated PRIVATE tegula_bindings tegula_cpu)
if(TEGULA_CUDA)
  target_link_libraries(tegula_emulated PRIVATE tegula_front)
else()
  target_sources(tegula_emulated PRIVATE ${front_sources})
  target_compile_definitions(tegula_emulated PRIVATE TEGULA_WITH_GPU=1)
endif()
target_link_options(tegula_emulated PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/bindings/exports.map LINKER:--wrap=TVMFFIEnvTensorAlloc)
set_target_properties(tegula_emulated PROPERTIES PREFIX "" OUTPUT_NAME _emulated)
