// Clusters of blocks that reach each other's shared memory. A block must not end while others still use its memory.
#pragma once

#include <cuda/ptx>

#include "tegula/tile/arch/sm80/memory.h"

namespace tegula::tile {
namespace arch {

TEGULA_DEVICE void barrier_arrive(ClusterShared barrier) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier.address) : "memory");
}

/// A cheaper arrival, which does not make this thread's writes visible to the other block.
TEGULA_DEVICE void barrier_release(ClusterShared barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier.address) : "memory");
}

/// `barrier_wait`, which also makes visible what other blocks wrote before they arrived.
TEGULA_DEVICE void barrier_wait_cluster(Shared barrier, int parity) {
  while (!cuda::ptx::mbarrier_try_wait_parity(cuda::ptx::sem_acquire, cuda::ptx::scope_cluster,
                                              pointer<uint64_t>(barrier), static_cast<uint32_t>(parity))) {
  }
}

}  // namespace arch

TEGULA_DEVICE int cluster_rank() { return static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()); }

/// The two halves of a barrier among all threads of the cluster.
TEGULA_DEVICE void arrive_cluster() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
TEGULA_DEVICE void wait_cluster() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

/// A cheaper `arrive_cluster`, which publishes only the mbarriers that this thread has initialized.
TEGULA_DEVICE void arrive_cluster_relaxed() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

/// The same place in the block of rank `rank`, for `load_shared` and `store_shared`.
TEGULA_DEVICE ClusterShared in_block(Shared address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address.address), "r"(rank));
  return {mapped};
}

}  // namespace tegula::tile
