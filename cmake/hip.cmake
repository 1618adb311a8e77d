# tegula_device for AMD GPUs. It needs a clang that knows them, and HIP's runtime library with its header.
if(NOT TEGULA_HIP_COMPILER)
  message(FATAL_ERROR "TEGULA_HIP needs ROCm's amdclang++: set ROCM_PATH, or name a clang++ in TEGULA_HIP_COMPILER")
endif()
find_path(TEGULA_HIP_INCLUDE hip/hip_runtime_api.h HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES include REQUIRED)
find_library(TEGULA_HIP_LIBRARY amdhip64 HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES lib REQUIRED)
if(NOT TEGULA_ARCHITECTURES)
  set(TEGULA_ARCHITECTURES gfx90a gfx942 gfx950)
endif()
list(JOIN TEGULA_ARCHITECTURES "," chips)

add_library(tegula_hip_options INTERFACE)
target_compile_definitions(tegula_hip_options INTERFACE __HIP_PLATFORM_AMD__)
target_include_directories(tegula_hip_options SYSTEM INTERFACE ${TEGULA_HIP_INCLUDE})
target_link_libraries(tegula_hip_options INTERFACE tegula_options ${TEGULA_HIP_LIBRARY})

# Compiles .cu files into a target. CMake's own HIP language would need all of ROCm, with its device libraries.
function(tegula_add_hip_sources target)
  foreach(source IN LISTS ARGN)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    set(object ${PROJECT_BINARY_DIR}/hip/${name}.o)
    cmake_path(GET object PARENT_PATH folder)
    file(MAKE_DIRECTORY ${folder})
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building HIP object ${name}"
      COMMAND ${TEGULA_HIP_COMPILER} -x hip -std=c++20 -O3 -fPIC --offload-arch=${chips} -nogpuinc -nogpulib
        -fhip-new-launch-api -include stdlib.h "-D__host__=__attribute__((host))" "-D__device__=__attribute__((device))"
        -fdata-sections -Xoffload-linker --gc-sections
        -Xoffload-linker --version-script=${PROJECT_SOURCE_DIR}/cmake/hip_exports.map
        -D__HIP_PLATFORM_AMD__ -idirafter ${TEGULA_HIP_INCLUDE} -I${PROJECT_SOURCE_DIR}/include
        -I${PROJECT_SOURCE_DIR}/src -MD -MF ${object}.d -c ${source} -o ${object} VERBATIM)
    target_sources(${target} PRIVATE ${object})
  endforeach()
  target_link_libraries(${target} PRIVATE tegula_hip_options)
endfunction()

add_library(tegula_device STATIC src/runtime/device/hip.cpp)
tegula_add_hip_sources(tegula_device ${portable_sources})
set_property(SOURCE src/runtime/device/hip.cpp PROPERTY COMPILE_DEFINITIONS TEGULA_CHIPS="${chips}")
