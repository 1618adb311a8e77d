find_package(GTest REQUIRED)

# The C++ API, through the shared library.
file(GLOB api_tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(api_tests ${api_tests})
target_link_libraries(api_tests PRIVATE tegula tegula_options GTest::gtest_main)
add_test(NAME api COMMAND api_tests)

add_subdirectory(tile)
