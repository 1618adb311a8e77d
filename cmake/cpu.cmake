# tegula_cpu: the objects that every flavour of the library shares, namely the runtime and the CPU kernels.
file(GLOB runtime_sources CONFIGURE_DEPENDS src/runtime/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS src/*/cpu*.cpp)

add_library(tegula_cpu OBJECT ${runtime_sources} ${cpu_sources})
target_link_libraries(tegula_cpu PUBLIC tegula_options OpenMP::OpenMP_CXX)
set_property(SOURCE src/runtime/operation.cpp PROPERTY COMPILE_DEFINITIONS
  TEGULA_VERSION="${PROJECT_VERSION}"
  TEGULA_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
