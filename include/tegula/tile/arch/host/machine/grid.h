// Runs a grid. Clusters start in the order of their indices, each when those before it have ended or can only poll.
#pragma once

#include <mutex>

#include "tegula/tile/arch/host/machine/barriers.h"

namespace tegula::tile::host {

/// Fibers outlive launches, since making one takes system calls.
struct FiberPool {
  std::vector<std::unique_ptr<Fiber>> all;
  std::vector<Fiber*> idle;
};

inline FiberPool fibers;

inline void end_block(Block& block) {
  for (const auto& [offset, barrier] : block.barriers) {
    if (!barrier.loads.empty()) fault({"race: the block ends with a load in flight to the mbarrier at byte ", offset});
  }
  for (const Thread& thread : block.threads) {
    if (thread.store_groups_unread != 0) {
      fault({"race: the block ends while a TMA store of thread ", thread.index, " reads its shared memory"});
    }
    for (const Transfer& store : thread.stores) std::memcpy(store.target, store.data.data(), store.data.size());
  }
  if (machine->grid.shape.overlap_previous && block.used_global && !block.waited_for_grid) {
    fault({"race: a block of an overlapped grid uses global memory and never calls wait_for_previous_grid"});
  }
}

/// A thread that has ended counts as having arrived wherever its warp, block or cluster meets.
inline void end_thread(Thread& thread) {
  Warp& warp = *thread.warp;
  Block& block = *thread.block;
  Cluster& cluster = *block.cluster;
  if (!thread.products.empty()) fault({"it ends with a product that it has not committed"});
  thread.wait = {};
  warp.live &= ~thread.lane_bit();
  if (warp.live == 0) {
    count_gathered(warp);
    release(warp, block.named_barriers[0].gathered);
    release(warp, cluster.gathered);
    if (--block.live_warps == 0) end_block(block);
    settle(block, block.named_barriers[0]);
  } else if (warp.arrived == warp.live && run_collective(warp)) {
    wake(warp, warp.live);
  }
  --cluster.live_threads;
  if (thread.cluster_arrivals > cluster.phase) --cluster.arrived;
  settle(cluster);
  machine->progressed = true;
}

/// The life of a fiber: one thread after another.
inline void serve_threads() {
  while (true) {
    Fiber& fiber = *self->fiber;
    try {
      machine->grid.body(machine->grid.kernel);
      end_thread(*self);
    } catch (...) {
      machine->fault = std::current_exception();
      machine->ready.clear();
    }
    fibers.idle.push_back(&fiber);
    run_next(fiber);
  }
}

inline Fiber* take_fiber() {
  if (fibers.idle.empty()) {
    return fibers.all.emplace_back(std::make_unique<Fiber>(serve_threads, static_cast<int>(fibers.all.size()))).get();
  }
  Fiber* fiber = fibers.idle.back();
  fibers.idle.pop_back();
  return fiber;
}

inline void start_block(Block& block) {
  const Grid& grid = machine->grid;
  const int warps = (grid.threads + warp_lanes - 1) / warp_lanes;
  block.live_warps = warps;
  block.threads = std::vector<Thread>(grid.threads);
  block.warps = std::vector<Warp>(warps);
  block.warpgroups = std::vector<Warpgroup>(grid.threads / group_lanes);
  block.shared = std::vector<std::byte>(grid.shape.shared_bytes, std::byte{poison});
  block.history = std::vector<WordHistory>((grid.shape.shared_bytes + 3) / 4);
  for (int index = 0; index < warps; ++index) {
    Warp& warp = block.warps[index];
    warp.index = index;
    warp.block = &block;
    warp.threads = &block.threads[static_cast<size_t>(index) * warp_lanes];
    warp.actor = block.cluster->add_actor({ActorInfo::warp, block.index, index});
    warp.registers = grid.registers > 0
                         ? grid.registers
                         : std::min(65536 / (warps * warp_lanes * grid.blocks_per_multiprocessor) / 8 * 8, 256);
  }
  for (int index = 0; index < grid.threads; ++index) {
    Thread& thread = block.threads[index];
    thread.index = index;
    thread.lane = index % warp_lanes;
    thread.warp = &block.warps[index / warp_lanes];
    thread.block = &block;
    thread.fiber = take_fiber();
    thread.warp->live |= thread.lane_bit();
  }
  for (Warp& warp : block.warps) wake(warp, warp.live);
}

inline void start_cluster(int first_block) {
  Cluster& cluster = *machine->clusters.emplace_back(std::make_unique<Cluster>());
  const int size = machine->grid.shape.cluster;
  cluster.blocks = std::vector<Block>(size);
  cluster.live_threads = size * machine->grid.threads;
  for (int rank = 0; rank < size; ++rank) {
    Block& block = cluster.blocks[rank];
    block.index = first_block + rank;
    block.rank = rank;
    block.cluster = &cluster;
    start_block(block);
  }
}

/// A line for each run of threads that wait for the same thing, and one for each mbarrier that is waited for.
[[gnu::cold]] inline std::string describe_waits(const Block& block) {
  std::string text;
  for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
    const auto [what, which] = block.threads[first].wait;
    while (end < block.threads.size() && block.threads[end].wait.what == what && block.threads[end].wait.which == which)
      ++end;
    if (what == nullptr) continue;
    text += join({"\n  block ", block.index, ", threads ", first, "-", end - 1, " wait for ", what});
    if (which >= 0) text += join({" ", which});
  }
  for (const auto& [offset, barrier] : block.barriers) {
    if (barrier.waiting.empty()) continue;
    text += join({"\n  block ", block.index, ", the mbarrier at byte ", offset, ": phase ", barrier.phase, " lacks ",
                  barrier.missing, " of ", barrier.arrivals, " arrivals and ", barrier.bytes, " bytes"});
  }
  return text;
}

[[noreturn, gnu::cold]] inline void report_deadlock() {
  std::string text = "deadlock:";
  for (const auto& cluster : machine->clusters) {
    for (const Block& block : cluster->blocks) text += describe_waits(block);
  }
  throw KernelFault(text);
}

inline void run_clusters() {
  // Blocks that take tickets give way to this many others, so that a later ticket runs before an earlier one.
  constexpr int64_t rivals = 3;
  constexpr int patience = 1000;
  const Launch& shape = machine->grid.shape;
  const int64_t places =
      std::max(emulator.multiprocessors * machine->grid.blocks_per_multiprocessor / shape.cluster, 1);
  int next_block = 0;
  int idle_rounds = 0;
  while (next_block < shape.blocks || !machine->clusters.empty()) {
    const int64_t wanted = idle_rounds > 0 ? places : std::min(places, rivals);
    if (next_block < shape.blocks && std::ssize(machine->clusters) < wanted) {
      start_cluster(emulator.backwards ? static_cast<int>(shape.blocks) - shape.cluster - next_block : next_block);
      next_block += shape.cluster;
    } else if (machine->paused.empty() || idle_rounds > patience) {
      report_deadlock();
    } else {
      std::ranges::reverse(machine->paused);
      wake_all(machine->paused);
    }
    machine->progressed = false;
    run_next(machine->launcher);
    if (machine->fault) std::rethrow_exception(machine->fault);
    idle_rounds = machine->progressed ? 0 : idle_rounds + 1;
    std::erase_if(machine->clusters, [](const auto& cluster) { return cluster->live_threads == 0; });
    if (machine->paused.empty() && !machine->clusters.empty()) report_deadlock();
  }
}

[[gnu::noinline]] inline void run_grid(const Grid& grid) {
  const Launch& shape = grid.shape;
  const auto refuse = [](std::initializer_list<Phrase> phrases) { throw DeviceError("launch: " + join(phrases)); };
  if (shape.shared_bytes < 0 || shape.shared_bytes > emulator.shared_bytes) {
    refuse({"shared_bytes must be at most ", emulator.shared_bytes, ", found ", shape.shared_bytes});
  }
  if (shape.cluster < 1 || shape.cluster > 8 || shape.blocks % shape.cluster != 0) {
    refuse({"cluster must be 1 to 8 and divide the ", shape.blocks, " blocks, found ", shape.cluster});
  }

  static std::mutex turn;
  const std::scoped_lock lock(turn);
  machine = std::make_unique<Machine>(Machine{grid});
  try {
    run_clusters();
  } catch (...) {
    fibers = {};  // They stopped in the middle of the kernel.
    throw;
  }
}

}  // namespace tegula::tile::host
