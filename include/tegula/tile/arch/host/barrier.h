// The host's twin of sm90/barrier.h.
#pragma once

#include "tegula/tile/arch/host/machine/barriers.h"

namespace tegula::tile {
namespace arch {

[[gnu::noinline]] inline void barrier_init(Shared barrier, int arrivals) {
  using namespace host;
  if (arrivals < 1 || arrivals >= 1 << 20) fault({"an mbarrier takes 1 to 2^20 - 1 arrivals, found ", arrivals});
  Block& block = *self->block;
  const uint32_t offset = shared_offset(block, barrier, 8, 8, "an mbarrier");
  if (!block.barriers.contains(offset)) note_write(block, offset, 8, background_agent(barrier_storage, 1), "init");
  MemoryBarrier& state = block.barriers[offset];
  if (!state.waiting.empty() || !state.loads.empty()) fault({"race: init of the mbarrier in use at byte ", offset});
  const Actor actor = block.cluster->add_actor({ActorInfo::loads, block.index, static_cast<int>(offset)});
  state = {.arrivals = arrivals, .missing = arrivals, .actor = actor, .init = agent_of(*self).mark};
}

inline void barrier_arrive(Shared barrier) { settle(host::count_in(*host::self->block, barrier, 1, 0)); }

inline void barrier_expect(Shared barrier, int bytes) { host::count_in(*host::self->block, barrier, 0, bytes); }

inline void barrier_arrive_expect(Shared barrier, int bytes) {
  settle(host::count_in(*host::self->block, barrier, 1, bytes));
}

[[gnu::noinline]] inline void barrier_include_copies(Shared barrier) {
  host::count_in(*host::self->block, barrier, 0, 0).copies.emplace_back(host::self, host::self->copies_started);
}

[[gnu::noinline]] inline void barrier_wait(Shared barrier, int parity) {
  using namespace host;
  if (parity != 0 && parity != 1) fault({"a parity is 0 or 1, found ", parity});
  MemoryBarrier& state = barrier_at(*self->block, barrier);
  while (static_cast<int>(state.phase % 2) == parity) {
    state.waiting.push_back(self);
    settle(state);
    suspend({"the mbarrier at byte", static_cast<int>(barrier.address - shared_start)});
  }
  self->failed_tests = 0;
  Clock& known = self->warp->known;
  if (known[state.actor] < state.phase) known.merge(state.completed);
}

/// A glance does not make loads land. A thread that keeps looking is waiting for them, and gives way.
[[gnu::noinline]] inline bool barrier_test(Shared barrier, int parity) {
  using namespace host;
  constexpr int glances = 64;
  MemoryBarrier& state = barrier_at(*self->block, barrier);
  if (static_cast<int>(state.phase % 2) != parity) {
    if (self->failed_tests >= glances) machine->progressed = true;
    barrier_wait(barrier, parity);
    return true;
  }
  if (++self->failed_tests >= glances) {
    settle(state, true);
    give_way();
  }
  return false;
}

}  // namespace arch

[[gnu::noinline]] inline void fence_shared_for_async() {
  release(*host::self->warp, host::self->block->cluster->fenced);
}

inline bool elect_lane() {
  static constexpr host::Collective election{"elect_lane", [](host::Warp& warp) {
                                               host::first_operands<bool>(warp) = true;
                                               return true;
                                             }};
  bool elected = false;
  host::converge(election, &elected);
  return elected;
}

}  // namespace tegula::tile
