// The tensor memory accelerator. One thread starts a copy; loads report their bytes to an mbarrier.
#pragma once

#include <cuda/ptx>

#include "tegula/tile/arch/cuda/tensor_map.h"

namespace tegula::tile {
namespace arch {

TEGULA_DEVICE uint64_t cache_policy(Reuse reuse) {
  uint64_t policy;
  if (reuse == Reuse::none) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Coordinates are always operands 0 to 4, so that one text serves every rank.
#define TEGULA_TMA_RANK(rank, coordinates, name, modifiers, before, after, ...)                                     \
  if constexpr (Rank == (rank)) {                                                                                   \
    asm volatile(name "." #rank "d" modifiers " " before "[%5, {" coordinates "}]" after ";" ::"r"(at[0]),          \
                 "r"(at[1 % Rank]), "r"(at[2 % Rank]), "r"(at[3 % Rank]), "r"(at[4 % Rank]), "l"(&map), __VA_ARGS__ \
                 : "memory");                                                                                       \
  }
#define TEGULA_TMA(...)                                           \
  static_assert(Rank >= 2 && Rank <= 5, "TMA takes 2 to 5 axes"); \
  TEGULA_TMA_RANK(2, "%0,%1", __VA_ARGS__)                        \
  TEGULA_TMA_RANK(3, "%0,%1,%2", __VA_ARGS__)                     \
  TEGULA_TMA_RANK(4, "%0,%1,%2,%3", __VA_ARGS__)                  \
  TEGULA_TMA_RANK(5, "%0,%1,%2,%3,%4", __VA_ARGS__)

/// Loads the box whose corner is `at`, contiguous axis first. Elements outside the tensor become zeros.
template <int Rank>
TEGULA_DEVICE void tma_load(Shared target, const TensorMap& map, const int (&at)[Rank], Shared barrier, Reuse reuse) {
  TEGULA_TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint", "[%6], ",
             ", [%7], %8", "r"(target.address), "r"(barrier.address), "l"(cache_policy(reuse)))
}

/// The same, into each block of the cluster whose bit is set in `blocks`, at the same target and barrier.
template <int Rank>
TEGULA_DEVICE void tma_multicast(Shared target, const TensorMap& map, const int (&at)[Rank], Shared barrier,
                                 uint16_t blocks, Reuse reuse) {
  TEGULA_TMA("cp.async.bulk.tensor",
             ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint", "[%6], ",
             ", [%7], %8, %9", "r"(target.address), "r"(barrier.address), "h"(blocks), "l"(cache_policy(reuse)))
}

/// Brings a box into L2.
template <int Rank>
TEGULA_DEVICE void tma_prefetch(const TensorMap& map, const int (&at)[Rank], Reuse reuse) {
  TEGULA_TMA("cp.async.bulk.prefetch.tensor", ".L2.global.L2::cache_hint", "", ", %6", "l"(cache_policy(reuse)))
}

/// Stores a box. Elements outside the tensor are dropped.
template <int Rank>
TEGULA_DEVICE void tma_store(const TensorMap& map, const int (&at)[Rank], Shared source, Reuse reuse) {
  const uint64_t policy = cache_policy(reuse);
  TEGULA_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group.L2::cache_hint", "", ", [%6], %7",
             "r"(source.address), "l"(policy))
}

/// Adds a box to the tensor.
template <int Rank>
TEGULA_DEVICE void tma_add(const TensorMap& map, const int (&at)[Rank], Shared source) {
  TEGULA_TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.add.bulk_group", "", ", [%6]", "r"(source.address));
}
#undef TEGULA_TMA
#undef TEGULA_TMA_RANK

TEGULA_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Copies of plain bytes. Addresses and sizes are multiples of 16.
TEGULA_DEVICE void bulk_load(Shared target, const void* source, int bytes, Shared barrier, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(target.address),
      "l"(source), "r"(bytes), "r"(barrier.address), "l"(cache_policy(reuse))
      : "memory");
}

TEGULA_DEVICE void bulk_multicast(Shared target, const void* source, int bytes, Shared barrier, uint16_t blocks,
                                  Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%0], [%1], "
      "%2, [%3], %4, %5;" ::"r"(target.address),
      "l"(source), "r"(bytes), "r"(barrier.address), "h"(blocks), "l"(cache_policy(reuse))
      : "memory");
}

TEGULA_DEVICE void bulk_store(void* target, Shared source, int bytes, Reuse reuse) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(target),
               "r"(source.address), "r"(bytes), "l"(cache_policy(reuse))
               : "memory");
}

}  // namespace arch

/// Closes a group of this thread's TMA stores.
TEGULA_DEVICE void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

/// Waits until at most `Pending` groups still read their shared memory. A block must not end before that.
template <int Pending = 0>
TEGULA_DEVICE void wait_stores_read() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Pending>{});
}

/// Waits until at most `Pending` groups have yet to reach global memory.
template <int Pending = 0>
TEGULA_DEVICE void wait_stores() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<Pending>{});
}

}  // namespace tegula::tile
