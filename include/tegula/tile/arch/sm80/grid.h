// The order between grids, and hints for the caches. Before Hopper, grids never overlap and there is no bulk prefetch.
#pragma once

#include "tegula/math/qualifiers.h"

namespace tegula::tile {

#if __CUDA_ARCH__ >= 900
/// With `Launch::overlap_previous`: returns when the grid before this one has finished and its writes are visible.
TEGULA_DEVICE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Lets a next grid that overlaps this one take multiprocessors as they come free.
TEGULA_DEVICE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Drops what this multiprocessor's L1 cache holds, so that later loads see what other multiprocessors have written.
TEGULA_DEVICE void forget_cached_loads() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

/// Brings bytes into L2. The address and the size are multiples of 16.
TEGULA_DEVICE void prefetch_bytes(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}
#else
TEGULA_DEVICE void wait_for_previous_grid() {}
TEGULA_DEVICE void allow_next_grid() {}
TEGULA_DEVICE void forget_cached_loads() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
TEGULA_DEVICE void prefetch_bytes(const void* /*source*/, int /*bytes*/) {}
#endif

}  // namespace tegula::tile
