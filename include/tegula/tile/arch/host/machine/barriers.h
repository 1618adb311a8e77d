// How the three kinds of barrier count: named barriers, the cluster's, and mbarriers.
#pragma once

#include "tegula/tile/arch/host/machine/schedule.h"
#include "tegula/tile/arch/host/machine/shared_memory.h"

namespace tegula::tile::host {

struct NamedArrival {
  int name;
  int threads;        ///< 0 for the whole block.
  bool vote = false;  ///< The warp's. Its first lane gets back whether any warp's was yes.
};

inline void settle(Block& block, NamedBarrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected > 0 ? barrier.expected : block.live_warps)) return;
  for (Warp* warp : barrier.waiting) {
    warp->known.merge(barrier.gathered);
    first_operands<NamedArrival>(*warp).vote = barrier.any;
    wake(*warp, warp->live);
  }
  barrier.waiting.clear();
  barrier.arrived = 0;
  barrier.any = false;
  barrier.gathered = {};
}

inline bool arrive_named(Warp& warp) {
  const auto [name, threads, vote] = first_operands<NamedArrival>(warp);
  Block& block = *warp.block;
  if (name < 0 || name >= std::ssize(block.named_barriers) || threads % warp_lanes != 0) {
    fault({"a named barrier takes a name below 16 and whole warps, found name ", name, " and ", threads, " threads"});
  }
  NamedBarrier& barrier = block.named_barriers[name];
  if (barrier.arrived > 0 && barrier.expected != threads / warp_lanes) {
    fault({"named barrier ", name, " is given ", threads, " threads while in use for ", barrier.expected * warp_lanes});
  }
  barrier.expected = threads / warp_lanes;
  ++barrier.arrived;
  barrier.any |= vote;
  release(warp, barrier.gathered);
  barrier.waiting.push_back(&warp);
  settle(block, barrier);
  return false;
}

inline void settle(Cluster& cluster) {
  if (cluster.arrived == 0 || cluster.arrived < cluster.live_threads) return;
  cluster.arrived = 0;
  ++cluster.phase;
  cluster.completed = cluster.gathered;
  wake_all(cluster.waiting);
}

/// Ends the phase if it can end. Loads land as late as they may: when a thread waits, unless `now` is set.
[[gnu::noinline]] inline void settle(MemoryBarrier& barrier, bool now = false) {
  const bool in_flight = !barrier.loads.empty() || !barrier.copies.empty();
  if (barrier.missing > 0 || (in_flight && barrier.waiting.empty() && !now)) return;
  for (const Transfer& load : barrier.loads) {
    std::memcpy(load.target, load.data.data(), load.data.size());
    barrier.bytes -= static_cast<int>(load.data.size());
  }
  for (const auto& copies : barrier.copies) {
    land_copies(*copies.first, {barrier.phase + 1, barrier.actor},
                [&](const Copy& copy) { return copy.number < copies.second; });
  }
  barrier.loads.clear();
  barrier.copies.clear();
  if (barrier.bytes < 0) fault({"an mbarrier gets ", -barrier.bytes, " bytes more than its phase expects"});
  if (barrier.bytes > 0) return;
  barrier.gathered.raise(barrier.actor, ++barrier.phase);
  barrier.completed = barrier.gathered;
  barrier.missing = barrier.arrivals;
  wake_all(barrier.waiting);
}

[[gnu::noinline]] inline MemoryBarrier& barrier_at(Block& block, Shared address) {
  const uint32_t offset = shared_offset(block, address, 8, 8, "an mbarrier");
  const auto found = block.barriers.find(offset);
  if (found == block.barriers.end()) fault({"race: the mbarrier at byte ", offset, " is used before its init"});
  const Access init = found->second.init;
  if (init.time > self->warp->known_inits[init.actor] && !agent_of(*self).comes_after(init)) {
    report_race(block, "an mbarrier", offset, init, " initialized");
  }
  return found->second;
}

/// Adds expected bytes, and then arrivals, to the open phase.
[[gnu::noinline]] inline MemoryBarrier& count_in(Block& block, Shared address, int arrivals, int bytes) {
  MemoryBarrier& barrier = barrier_at(block, address);
  if (barrier.missing == 0) settle(barrier, true);
  if (barrier.missing < arrivals) {
    fault({"the mbarrier at byte ", address.address - shared_start, " gets more than its ", barrier.arrivals,
           " arrivals, while its phase still expects ", barrier.bytes, " bytes"});
  }
  barrier.bytes += bytes;
  if (bytes < 0 || barrier.bytes >= 1 << 20) fault({"an mbarrier expects under 2^20 bytes, found ", barrier.bytes});
  barrier.missing -= arrivals;
  if (arrivals > 0) release(*self->warp, barrier.gathered);
  return barrier;
}

}  // namespace tegula::tile::host
