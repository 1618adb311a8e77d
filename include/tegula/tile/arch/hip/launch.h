// Launches on HIP.
#pragma once

#include "tegula/tile/arch/hip/status.h"
#include "tegula/tile/arch/kernel.h"

namespace tegula::tile {
namespace arch {

// The kernel is used where the launch has put it. A copy would go to scratch memory as soon as it was indexed.
template <class Kernel>
__attribute__((global, amdgpu_flat_work_group_size(Kernel::threads, Kernel::threads))) void entry(Kernel /*kernel*/) {
  (*(const Kernel*)__builtin_amdgcn_kernarg_segment_ptr())();
}

}  // namespace arch

/// Queues a kernel on the current device. An empty grid does nothing.
template <class Kernel>
void launch(const Kernel& kernel, const Launch& shape) {
  if (!arch::has_blocks<Kernel>(shape)) return;
  if (shape.blocks * Kernel::threads > UINT32_MAX) {
    throw InvalidArgument("launch: a grid on HIP has fewer than 2^32 threads, found " +
                          std::to_string(shape.blocks * Kernel::threads));
  }
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  arch::check_status(
      hipLaunchKernel(reinterpret_cast<const void*>(arch::entry<Kernel>), dim3(shape.blocks), dim3(Kernel::threads),
                      arguments, shape.shared_bytes, static_cast<hipStream_t>(shape.stream)),
      "launching a kernel");
}

/// Queues the zeroing of device memory.
inline void clear_memory(void* data, size_t bytes, void* stream) {
  arch::check_status(hipMemsetAsync(data, 0, bytes, static_cast<hipStream_t>(stream)), "clearing memory");
}

}  // namespace tegula::tile
