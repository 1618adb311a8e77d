# Each .cu test runs on the host target and on a GPU. The .cpp tests are about the host target itself.
file(GLOB kernel_tests CONFIGURE_DEPENDS *_test.cu)
file(GLOB hopper_tests CONFIGURE_DEPENDS sm90*_test.cu)
set(portable_tests ${kernel_tests})
list(REMOVE_ITEM portable_tests ${hopper_tests})
file(GLOB host_tests CONFIGURE_DEPENDS *_test.cpp)

# One translation unit for each target, since GoogleTest and the layer take longer to compile than any one test.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
include_directories(${PROJECT_SOURCE_DIR}/examples)

add_executable(tile_host_tests ${host_tests})
tegula_add_host_sources(tile_host_tests ${kernel_tests})
target_link_libraries(tile_host_tests PRIVATE GTest::gtest_main)
add_test(NAME tile_host COMMAND tile_host_tests)

if(TEGULA_CUDA)
  # Hopper runs the portable tests twice: with its own instructions, and from Ampere's PTX.
  add_executable(tile_tests ${portable_tests})
  target_compile_options(tile_tests PRIVATE -arch=sm_80 -DTEGULA_NEEDS_HOPPER=0)
  add_executable(tile_sm90_tests ${kernel_tests})
  target_compile_options(tile_sm90_tests PRIVATE ${hopper_code} -DTEGULA_NEEDS_HOPPER=1)
  foreach(name tile tile_sm90)
    target_link_libraries(${name}_tests PRIVATE tegula_cuda_options GTest::gtest_main)
    add_test(NAME ${name} COMMAND ${name}_tests)
  endforeach()
elseif(TEGULA_HIP)
  add_executable(tile_tests)
  tegula_add_hip_sources(tile_tests ${portable_tests})
  target_link_libraries(tile_tests PRIVATE GTest::gtest_main)
  add_test(NAME tile COMMAND tile_tests)

  add_executable(tile_cdna_tests cdna_profiles.cpp)
  tegula_add_host_sources(tile_cdna_tests ${portable_tests})
  target_compile_definitions(tile_cdna_tests PRIVATE TEGULA_CDNA=1)
  target_link_libraries(tile_cdna_tests PRIVATE GTest::gtest)
  foreach(chip gfx90a gfx942 gfx950 hygon)
    add_test(NAME tile_host_${chip} COMMAND tile_cdna_tests ${chip})
    set_tests_properties(tile_host_${chip} PROPERTIES LABELS amd)
  endforeach()
endif()

add_test(NAME tile_impossible_shapes COMMAND ${CMAKE_COMMAND}
  -DCOMPILER=${CMAKE_CXX_COMPILER} -DINCLUDE=${PROJECT_SOURCE_DIR}/include
  -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/impossible_shapes.h -P ${CMAKE_CURRENT_SOURCE_DIR}/expect_errors.cmake)
