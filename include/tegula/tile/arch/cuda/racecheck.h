// compute-sanitizer's racecheck does not carry an order through `__syncwarp` into an mbarrier, so it reports every
// hand-over that one lane makes for its warp. It does carry one from mbarrier to mbarrier. With TEGULA_RACECHECK,
// `sync_warp` therefore also passes an mbarrier of the warp's own, behind the kernel's shared memory.
#pragma once

#include <algorithm>

#include "tegula/math/integer.h"
#include "tegula/tile/arch/types.h"

namespace tegula::tile::arch::racecheck {

#ifdef TEGULA_RACECHECK
inline namespace on {  // Objects without the option have functions of the same names.

constexpr int hopper_bytes = 227 * 1024;

TEGULA_HOST_DEVICE int barrier_bytes(int threads) { return ceil_div(threads, 32) * 8; }

inline int with_barriers(int shared_bytes, int threads) {
  return std::min(round_up(shared_bytes, 8) + barrier_bytes(threads), hopper_bytes);
}

/// 0 in a kernel that leaves no room.
TEGULA_DEVICE uint32_t own_barrier() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  const auto end = static_cast<uint32_t>(__cvta_generic_to_shared(dynamic_shared)) + bytes;
  return bytes == hopper_bytes ? 0 : end - barrier_bytes(blockDim.x) + threadIdx.x / 32 * 8;
}

TEGULA_DEVICE void init_barriers() {
  if (own_barrier() != 0 && threadIdx.x % 32 == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::"r"(own_barrier()) : "memory");
  }
  __syncthreads();
}

TEGULA_DEVICE void pass_barrier() {
  if (own_barrier() == 0) return;
  asm volatile(
      "{.reg .b64 phase; .reg .pred over; mbarrier.arrive.shared.b64 phase, [%0];"
      " again: mbarrier.try_wait.shared.b64 over, [%0], phase; @!over bra again;}" ::"r"(own_barrier())
      : "memory");
}

}  // namespace on
#else

inline int with_barriers(int shared_bytes, int /*threads*/) { return shared_bytes; }
TEGULA_DEVICE void init_barriers() {}
TEGULA_DEVICE void pass_barrier() {}

#endif

}  // namespace tegula::tile::arch::racecheck
