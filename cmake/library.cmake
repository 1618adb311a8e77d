# tegula_front: each operation's checks and kernel table. tegula: the shared library, and its installed package.
file(GLOB front_sources CONFIGURE_DEPENDS src/*/*.cpp)
list(FILTER front_sources EXCLUDE REGEX "src/(runtime|bindings|cpu)/[^/]*$|/cpu[^/]*$")

add_library(tegula_front OBJECT ${front_sources})
target_link_libraries(tegula_front PUBLIC tegula_options)
target_compile_definitions(tegula_front PRIVATE TEGULA_WITH_GPU=${with_gpu} TEGULA_WITH_SM90=${with_sm90})

if(SKBUILD AND NOT TEGULA_TESTS)
  return()
endif()

add_library(tegula SHARED)
add_library(tegula::tegula ALIAS tegula)
target_link_libraries(tegula PRIVATE tegula_front tegula_cpu tegula_device)
target_link_options(tegula PRIVATE LINKER:--exclude-libs,ALL)
target_compile_features(tegula PUBLIC cxx_std_20)
target_include_directories(tegula PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
set_target_properties(tegula PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(NOT SKBUILD)
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(tegula-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS tegula EXPORT tegula)
  install(DIRECTORY include/tegula TYPE INCLUDE)
  install(EXPORT tegula NAMESPACE tegula:: FILE tegula-config.cmake DESTINATION lib/cmake/tegula)
  install(FILES ${PROJECT_BINARY_DIR}/tegula-config-version.cmake DESTINATION lib/cmake/tegula)
endif()
