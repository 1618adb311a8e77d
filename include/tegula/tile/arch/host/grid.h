// The host's twin of sm80/grid.h.
#pragma once

#include "tegula/tile/arch/host/machine/global_memory.h"

namespace tegula::tile {

inline void wait_for_previous_grid() { host::self->block->waited_for_grid = true; }

inline void allow_next_grid() {}

inline void forget_cached_loads() {}

inline void prefetch_bytes(const void* source, int bytes) { host::check_bulk(source, bytes); }

}  // namespace tegula::tile
