// Who runs next. A warp runs until none of its lanes can, so warps drift as far apart as their barriers allow. A
// blocked thread costs nothing until the event that it waits for wakes it.
#pragma once

#include <bit>

#include "tegula/tile/arch/host/machine/banks.h"
#include "tegula/tile/arch/host/machine/fault.h"

namespace tegula::tile::host {

[[gnu::noinline]] inline void wake(Warp& warp, uint64_t lanes) {
  warp.ready |= lanes;
  if (!warp.queued) machine->ready.push_back(&warp);
  warp.queued = true;
}

inline void wake(Thread& thread) { wake(*thread.warp, thread.lane_bit()); }

inline void wake_all(std::vector<Thread*>& threads) {
  for (Thread* thread : threads) wake(*thread);
  threads.clear();
}

/// Leaves `from` for the next thread that is ready, or for the launcher if there is none.
inline void run_next(Continuation& from) {
  for (auto& queue = machine->ready; !queue.empty(); queue.pop_front()) {
    Warp& warp = *queue.front();
    if (warp.ready != 0) {
      self = &warp.threads[std::countr_zero(warp.ready)];
      warp.ready &= warp.ready - 1;
      if (self->fiber != &from) from.switch_to(*self->fiber);
      return;
    }
    warp.queued = false;
  }
  if (&from != &machine->launcher) from.switch_to(machine->launcher);
}

/// Returns after someone has woken this thread.
[[gnu::noinline]] inline void suspend(Wait reason) {
  self->wait = reason;
  run_next(*self->fiber);
}

/// Lets every other thread run as far as it can.
[[gnu::noinline]] inline void give_way() {
  machine->paused.push_back(self);
  suspend({"a change in the memory that it polls"});
}

/// Passes on all that a warp has done and learnt.
inline void release(Warp& warp, Clock& into) {
  into.merge(warp.known);
  into.raise(warp.actor, warp.time++);
}

/// Runs the collective that every live lane has reached. Returns whether the warp goes on.
inline bool run_collective(Warp& warp) {
  if (!warp.sites.empty()) count_gathered(warp);
  warp.arrived = 0;
  warp.known.raise(warp.actor, warp.time);
  const bool goes_on = warp.collective->run(warp);
  ++warp.time;
  return goes_on;
}

/// Takes part in a collective instruction. It orders the memory accesses of the warp's lanes.
[[gnu::noinline]] inline void converge(const Collective& collective, void* operands = nullptr, int which = -1) {
  Warp& warp = *self->warp;
  if (warp.arrived != 0 && warp.collective != &collective) {
    fault({"divergence: it is at ", collective.name, " while other lanes of its warp are at ", warp.collective->name});
  }
  const uint64_t own = self->lane_bit();
  self->operands = operands;
  warp.collective = &collective;
  warp.arrived |= own;
  if (warp.arrived == warp.live && run_collective(warp)) {
    warp.ready |= warp.live & ~own;
  } else {
    suspend({collective.name, which});
  }
  self->operands = nullptr;
}

/// What a lane passed to `converge`.
template <class Operands>
Operands& operands_of(Warp& warp, int lane) {
  return *static_cast<Operands*>(warp.threads[lane].operands);
}

template <class Operands>
Operands& first_operands(Warp& warp) {
  return operands_of<Operands>(warp, std::countr_zero(warp.live));
}

inline void require_all_lanes(const Warp& warp) {
  if (std::popcount(warp.live) < warp_lanes) {
    fault({"divergence: ", warp.collective->name, " needs all ", warp_lanes, " lanes, and some have ended"});
  }
}

}  // namespace tegula::tile::host
