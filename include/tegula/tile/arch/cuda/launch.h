// Launches on CUDA.
#pragma once

#include <cuda_runtime.h>

#include "tegula/tile/arch/cuda/status.h"
#include "tegula/tile/arch/kernel.h"

namespace tegula::tile {
namespace arch {

template <class Kernel, int Resident = resident_blocks<Kernel>()>
__global__ __launch_bounds__(Kernel::threads, Resident) void entry(const __grid_constant__ Kernel kernel) {
  kernel();
}

// More than 48 KB of shared memory needs an opt-in, for each kernel on each device. It asks for the device's most,
// since a smaller figure could undo another thread's.
template <class Kernel>
void allow_large_shared_memory() {
  thread_local int allowed_on = -1;
  int device = 0;
  check_status(cudaGetDevice(&device), "reading the current device");
  if (device == allowed_on) return;
  int most = 0;
  check_status(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "querying the device");
  check_status(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
               "reserving shared memory");
  allowed_on = device;
}

}  // namespace arch

/// Queues a kernel on the current device. An empty grid does nothing.
template <class Kernel>
void launch(const Kernel& kernel, const Launch& shape) {
  if (!arch::has_blocks<Kernel>(shape)) return;
  if (shape.shared_bytes > 48 * 1024) arch::allow_large_shared_memory<Kernel>();

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.overlap_previous) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{dim3(shape.blocks),
                                  dim3(Kernel::threads),
                                  static_cast<size_t>(shape.shared_bytes),
                                  static_cast<cudaStream_t>(shape.stream),
                                  attributes,
                                  count};
  arch::check_status(cudaLaunchKernelEx(&config, arch::entry<Kernel>, kernel), "launching a kernel");
}

/// Queues the zeroing of device memory.
inline void clear_memory(void* data, size_t bytes, void* stream) {
  arch::check_status(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)), "clearing memory");
}

}  // namespace tegula::tile
