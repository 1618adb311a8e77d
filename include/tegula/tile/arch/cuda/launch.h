// Launches on CUDA.
#pragma once

#include <cuda_runtime.h>

#include "tegula/tile/arch/cuda/racecheck.h"
#include "tegula/tile/arch/cuda/status.h"
#include "tegula/tile/arch/kernel.h"

namespace tegula::tile {
namespace arch {

template <class Kernel, int Resident = resident_blocks<Kernel>()>
__global__ __launch_bounds__(Kernel::threads, Resident) void entry(const __grid_constant__ Kernel kernel) {
  racecheck::init_barriers();
  kernel();
}

template <class Kernel>
__global__ __maxnreg__(Kernel::register_cap) void capped_entry(const __grid_constant__ Kernel kernel) {
  racecheck::init_barriers();
  kernel();
}

template <class Kernel>
constexpr auto entry_of() {
  if constexpr (named_registers<Kernel>() > 0) {
    return capped_entry<Kernel>;
  } else {
    return entry<Kernel>;
  }
}

/// Readies a kernel for the current device, once, and says whether its code there can wait for a previous grid.
template <class Kernel>
bool prepare() {
  thread_local int prepared_on = -1;
  thread_local bool can_wait = false;
  int device = 0;
  check_status(cudaGetDevice(&device), "reading the current device");
  if (device == prepared_on) return can_wait;

  // More than 48 KB of shared memory needs an opt-in. This asks for the device's most, since a smaller figure could
  // undo another thread's.
  int most = 0;
  check_status(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "querying the device");
  check_status(cudaFuncSetAttribute(entry_of<Kernel>(), cudaFuncAttributeMaxDynamicSharedMemorySize, most),
               "reserving shared memory");
  cudaFuncAttributes code{};
  check_status(cudaFuncGetAttributes(&code, entry_of<Kernel>()), "querying a kernel");
  prepared_on = device;
  can_wait = code.ptxVersion >= 90;
  return can_wait;
}

}  // namespace arch

/// Queues a kernel on the current device. An empty grid does nothing.
template <class Kernel>
void launch(const Kernel& kernel, const Launch& shape) {
  if (!arch::has_blocks<Kernel>(shape)) return;
  const bool can_overlap = arch::prepare<Kernel>();

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.overlap_previous && can_overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{
      dim3(shape.blocks),
      dim3(Kernel::threads),
      static_cast<size_t>(arch::racecheck::with_barriers(shape.shared_bytes, Kernel::threads)),
      static_cast<cudaStream_t>(shape.stream),
      attributes,
      count};
  arch::check_status(cudaLaunchKernelEx(&config, arch::entry_of<Kernel>(), kernel), "launching a kernel");
}

/// Queues the zeroing of device memory.
inline void clear_memory(void* data, size_t bytes, void* stream) {
  arch::check_status(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)), "clearing memory");
}

}  // namespace tegula::tile
