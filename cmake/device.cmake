# tegula_device: the GPU kernels and the device queries that go with them; without a GPU compiler, only the queries.
# Sources named sm90* need Hopper. The others are portable.
file(GLOB hopper_sources CONFIGURE_DEPENDS src/*/sm90*.cu)
file(GLOB portable_sources CONFIGURE_DEPENDS src/*/*.cu)
list(REMOVE_ITEM portable_sources ${hopper_sources})

set(with_gpu 1)
set(with_sm90 0)
if(TEGULA_CUDA)
  include(cmake/cuda.cmake)
elseif(TEGULA_HIP)
  include(cmake/hip.cmake)
else()
  set(with_gpu 0)
  add_library(tegula_device OBJECT src/runtime/device/none.cpp)
  target_link_libraries(tegula_device PUBLIC tegula_options)
endif()
