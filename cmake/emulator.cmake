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

# A twin of _native.so, in which CPU tensors lie on an emulated GPU.
function(tegula_add_emulated name has_sm90)
  add_library(tegula_${name} MODULE src/runtime/device/emulated.cpp src/bindings/emulated/controls.cpp)
  tegula_add_host_sources(tegula_${name} ${ARGN})
  target_link_libraries(tegula_${name} PRIVATE tegula_bindings tegula_cpu)
  if(with_gpu AND with_sm90 EQUAL has_sm90)
    target_link_libraries(tegula_${name} PRIVATE tegula_front)
  else()
    target_sources(tegula_${name} PRIVATE ${front_sources})
    target_compile_definitions(tegula_${name} PRIVATE TEGULA_WITH_GPU=1 TEGULA_WITH_SM90=${has_sm90})
  endif()
  target_link_options(tegula_${name} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/bindings/exports.map LINKER:--wrap=TVMFFIEnvTensorAlloc)
  set_target_properties(tegula_${name} PROPERTIES PREFIX "" OUTPUT_NAME _${name})
endfunction()

# The emulated GPU is of the family that the build is for. The other is built on request.
tegula_add_emulated(emulated 1 ${portable_sources} ${hopper_sources})
tegula_add_emulated(emulated_cdna 0 ${portable_sources})
target_compile_definitions(tegula_emulated_cdna PRIVATE TEGULA_CDNA=1)
set_property(TARGET tegula_emulated PROPERTY EXCLUDE_FROM_ALL ${TEGULA_HIP})
set_property(TARGET tegula_emulated_cdna PROPERTY EXCLUDE_FROM_ALL $<NOT:$<BOOL:${TEGULA_HIP}>>)
