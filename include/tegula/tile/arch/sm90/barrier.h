// Hopper's ways to wait: mbarriers and the proxy fence.
#pragma once

#include <cuda/ptx>

#include "tegula/tile/arch/sm80/memory.h"

namespace tegula::tile {
namespace arch {

TEGULA_DEVICE void barrier_init(Shared barrier, int arrivals) {
  cuda::ptx::mbarrier_init(pointer<uint64_t>(barrier), static_cast<uint32_t>(arrivals));
}

TEGULA_DEVICE void barrier_arrive(Shared barrier) { cuda::ptx::mbarrier_arrive(pointer<uint64_t>(barrier)); }

/// The phase also waits for `bytes` more from TMA. This is not an arrival.
TEGULA_DEVICE void barrier_expect(Shared barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier.address), "r"(bytes) : "memory");
}

TEGULA_DEVICE void barrier_arrive_expect(Shared barrier, int bytes) {
  cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta, cuda::ptx::space_shared,
                                       pointer<uint64_t>(barrier), static_cast<uint32_t>(bytes));
}

/// The phase also waits for this thread's `copy_async` calls so far. This is not an arrival.
TEGULA_DEVICE void barrier_include_copies(Shared barrier) {
  cuda::ptx::cp_async_mbarrier_arrive(pointer<uint64_t>(barrier));
}

/// Waits until the phase of this parity is over. Parity 1 passes at once on a new barrier.
TEGULA_DEVICE void barrier_wait(Shared barrier, int parity) {
  while (!cuda::ptx::mbarrier_try_wait_parity(pointer<uint64_t>(barrier), static_cast<uint32_t>(parity))) {
  }
}

/// Whether the phase of this parity is over, without waiting.
TEGULA_DEVICE bool barrier_test(Shared barrier, int parity) {
  return cuda::ptx::mbarrier_test_wait_parity(pointer<uint64_t>(barrier), static_cast<uint32_t>(parity));
}

}  // namespace arch

/// Orders this thread's ordinary accesses to shared memory before later ones by TMA and wgmma. A writer calls it
/// before the barrier that hands the data over.
TEGULA_DEVICE void fence_shared_for_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

/// True in one lane of the warp. Every lane calls it.
TEGULA_DEVICE bool elect_lane() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

}  // namespace tegula::tile
