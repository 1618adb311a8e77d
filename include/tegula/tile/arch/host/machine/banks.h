// Counts bank conflicts. Lanes run one after another, so their accesses are gathered by the instruction that made
// them, and counted when the warp next meets.
#pragma once

#include <algorithm>

#include "tegula/tile/arch/host/machine/state.h"

namespace tegula::tile::host {

/// One instruction, with an address for each lane, or 0 where a lane is idle. The banks serve 128 bytes' worth of
/// lanes at a time, in as many passes as the busiest bank has distinct words.
[[gnu::noinline]] inline void count_passes(const std::array<uint32_t, warp_lanes>& addresses, int bytes) {
  const int width = std::max(bytes, 4);
  const int together = 128 / width;
  for (int first = 0; first < warp_lanes; first += together) {
    const uint32_t* lanes = &addresses[first];
    int depth[warp_lanes] = {};
    int passes = 0;
    for (int lane = 0; lane < together; ++lane) {
      const uint32_t unit = lanes[lane] / width;
      const bool repeated = std::any_of(lanes, lanes + lane, [&](uint32_t other) { return other / width == unit; });
      if (unit != 0 && !repeated) passes = std::max(passes, ++depth[unit % together]);
    }
    emulator.banks.passes += passes;
    emulator.banks.conflicts += std::max(passes - 1, 0);
  }
}

/// Notes this lane's part in the instruction at `site`.
[[gnu::noinline]] inline void gather_access(const void* site, Shared address, int bytes) {
  AccessSite& gathered = self->warp->sites[site];
  gathered.bytes = bytes;
  const size_t run = gathered.runs_by_lane[self->lane]++;
  if (run == gathered.runs.size()) gathered.runs.emplace_back();
  gathered.runs[run][self->lane] = address.address;
}

[[gnu::noinline]] inline void count_gathered(Warp& warp) {
  for (const auto& [site, gathered] : warp.sites) {
    for (const auto& addresses : gathered.runs) count_passes(addresses, gathered.bytes);
  }
  warp.sites.clear();
}

}  // namespace tegula::tile::host
