// CDNA's side of sm80/grid.h. Its grids never overlap, and it has no prefetch.
#pragma once

#include "tegula/math/qualifiers.h"

namespace tegula::tile {

TEGULA_DEVICE void wait_for_previous_grid() {}
TEGULA_DEVICE void allow_next_grid() {}
TEGULA_DEVICE void forget_cached_loads() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }
TEGULA_DEVICE void prefetch_bytes(const void* /*source*/, int /*bytes*/) {}

}  // namespace tegula::tile
