# _native.so: the whole library behind the tvm-ffi ABI. It links to neither Python nor PyTorch.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
add_library(tegula_bindings OBJECT ${binding_sources})
target_link_libraries(tegula_bindings PUBLIC tegula_options tvm_ffi::header tvm_ffi::shared)

add_library(tegula_native MODULE)
target_link_libraries(tegula_native PRIVATE tegula_bindings tegula_front tegula_cpu tegula_device)
target_link_options(tegula_native PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/bindings/exports.map)
set_target_properties(tegula_native PROPERTIES PREFIX "" OUTPUT_NAME _native)
if(SKBUILD)
  install(TARGETS tegula_native DESTINATION tegula)
endif()
