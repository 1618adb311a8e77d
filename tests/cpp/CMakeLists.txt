if(CMAKE_CROSSCOMPILING)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL SYSTEM)  # Debian's libgtest-dev brings these sources.
  target_compile_options(gtest PRIVATE -w)
else()
  find_package(GTest REQUIRED)
endif()

# The C++ API, through the shared library.
file(GLOB api_tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(api_tests ${api_tests})
target_link_libraries(api_tests PRIVATE tegula tegula_options GTest::gtest_main)
add_test(NAME api COMMAND api_tests)

# The same binary on processors without AVX-512, and without AVX.
find_program(QEMU qemu-${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(processors Haswell qemu64)
  set(levels avx2 baseline)
endif()
foreach(processor level IN ZIP_LISTS processors levels)
  add_test(NAME api_on_${level} COMMAND ${QEMU} -cpu ${processor} $<TARGET_FILE:api_tests> --gtest_filter=*CpuLevel*)
  set_tests_properties(api_on_${level} PROPERTIES ENVIRONMENT EXPECTED_LEVEL=${level} DISABLED $<NOT:$<BOOL:${QEMU}>>)
endforeach()

# find_package(tegula), from another project.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME package COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${CMAKE_CURRENT_BINARY_DIR}/package
  --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix} --test-command scan)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(package PROPERTIES FIXTURES_REQUIRED installed)

add_subdirectory(tile)

if(TEGULA_CUDA)
  add_executable(cuda_runtime_tests cuda_runtime.cpp ${PROJECT_SOURCE_DIR}/src/runtime/device/cuda.cpp)
  target_compile_definitions(cuda_runtime_tests PRIVATE TEGULA_TOOLKIT="13" TEGULA_CAPABILITIES=86,100)
  target_link_libraries(cuda_runtime_tests PRIVATE tegula_cuda_options GTest::gtest_main)
  target_link_options(cuda_runtime_tests PRIVATE LINKER:--wrap=cudaDeviceGetAttribute)
  add_test(NAME cuda_runtime COMMAND cuda_runtime_tests)
endif()

# What `make test-amd` builds. The tests that it runs have the label amd.
if(TEGULA_HIP)
  add_executable(hip_runtime_tests hip_runtime.cpp)
  target_link_libraries(hip_runtime_tests PRIVATE tegula tegula_hip_options GTest::gtest_main)
  add_test(NAME hip_runtime COMMAND hip_runtime_tests)
  set_tests_properties(hip_runtime PROPERTIES LABELS amd)
  if(TEGULA_PYTHON)
    add_custom_target(amd_tests)
    add_dependencies(amd_tests tegula_native tegula_emulated_cdna hip_runtime_tests tile_tests tile_cdna_tests)
  endif()
endif()
