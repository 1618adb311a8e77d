// Everything that the emulated GPU holds while a kernel runs.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <vector>

#include "tegula/tile/arch/host/emulator.h"
#include "tegula/tile/arch/host/machine/clock.h"
#include "tegula/tile/arch/host/machine/fiber.h"
#include "tegula/tile/arch/lanes.h"
#include "tegula/tile/arch/types.h"

namespace tegula::tile::host {

constexpr int warp_lanes = Lanes::warp_size;
constexpr int group_lanes = 4 * warp_lanes;

/// Shared addresses start here, as on a GPU, so that an address of 0 is out of bounds.
constexpr uint32_t shared_start = 1024;

struct Warp;
struct Block;
struct Cluster;

/// Finished items leave a queue in groups: `commit` closes one, and a wait spares the newest few.
struct Groups {
  uint32_t committed = 0;

  [[nodiscard]] uint32_t open() const { return committed + 1; }
  [[nodiscard]] uint32_t all_but(uint32_t pending) const { return committed - std::min(committed, pending); }
};

/// A `copy_async` that has not landed.
struct Copy {
  uint64_t number;
  uint32_t group;
  Shared target;
  int bytes;
  std::array<std::byte, 16> data;
};

/// Bytes on their way by TMA.
struct Transfer {
  std::byte* target;
  std::vector<std::byte> data;
  uint32_t group = 0;
};

/// One lane's part in a wgmma.
struct Product {
  float* sums;
  std::array<uint32_t, 4> a_words;
  uint64_t a;
  uint64_t b;
  int width;
  bool is_bf16;
  bool a_in_registers;
  bool transpose_a;
  bool transpose_b;
  bool add;
  bool is_e4m3 = false;
};

/// What a thread is blocked on, for the report of a deadlock.
struct Wait {
  const char* what = nullptr;
  int which = -1;
};

struct Thread {
  int index = 0;
  int lane = 0;
  Warp* warp = nullptr;
  Block* block = nullptr;
  Fiber* fiber = nullptr;
  void* operands = nullptr;  ///< Of the collective instruction that it is in.
  Wait wait;

  std::vector<Copy> copies;
  uint64_t copies_started = 0;
  Groups copy_groups;

  std::vector<Transfer> stores;
  Groups store_groups;
  Actor store_actor = 0;
  uint32_t store_groups_unread = 0;  ///< The newest group that may still be reading shared memory, or 0.

  std::vector<Product> products;  ///< Not yet committed.
  uint32_t cluster_arrivals = 0;
  int polls = 0;
  int failed_tests = 0;  ///< Of mbarriers, since it last passed one.

  [[nodiscard]] uint64_t lane_bit() const { return uint64_t{1} << lane; }
};

/// An instruction that all lanes of a warp run together. The last to arrive calls `run`, which returns whether the
/// warp goes on; if not, whoever ends its wait wakes it.
struct Collective {
  const char* name;
  bool (*run)(Warp&);
};

/// The lanes' addresses in each run of one load or store instruction.
struct AccessSite {
  int bytes = 0;
  std::array<size_t, warp_lanes> runs_by_lane{};
  std::vector<std::array<uint32_t, warp_lanes>> runs;
};

struct Warp {
  int index = 0;
  Block* block = nullptr;
  Thread* threads = nullptr;

  // Each has a bit for a lane.
  uint64_t live = 0;
  uint64_t ready = 0;
  uint64_t arrived = 0;

  bool queued = false;
  const Collective* collective = nullptr;

  Actor actor = 0;
  uint32_t time = 1;
  Clock known;        ///< Its own entry is the last time that all its lanes are sure of.
  Clock known_inits;  ///< More that it knows, but only of the inits of mbarriers.

  int registers = 0;
  std::map<const void*, AccessSite> sites;
};

/// The accumulator of products in flight, while its registers hold poison.
struct HeldSums {
  std::array<float*, group_lanes> registers;
  int width;
  uint32_t group;
  std::vector<float> values;  ///< [64][width]
};

struct Warpgroup {
  Actor actor = 0;
  int arrived = 0;
  Groups groups;
  std::vector<HeldSums> sums;
};

struct NamedBarrier {
  int expected = 0;  ///< Warps; 0 means all that have not ended.
  int arrived = 0;
  bool any = false;  ///< Of the votes so far.
  Clock gathered;
  std::vector<Warp*> waiting;
};

struct MemoryBarrier {
  int arrivals = 0;
  int missing = 0;  ///< Arrivals that this phase still needs.
  int bytes = 0;    ///< Expected less landed.
  uint32_t phase = 0;
  Actor actor = 0;
  Access init;
  Clock gathered;
  Clock completed;
  std::vector<Transfer> loads;
  std::vector<std::pair<Thread*, uint64_t>> copies;  ///< A thread's copies below a number.
  std::vector<Thread*> waiting;
};

/// The last write to a word of shared memory, and some reads since. A read that is forgotten can hide a race, but
/// never invent one.
struct WordHistory {
  Access write;
  Access reads[3];
};

struct Block {
  int index = 0;
  int rank = 0;
  Cluster* cluster = nullptr;
  int live_warps = 0;
  int spare_registers = 0;
  bool used_global = false;
  bool waited_for_grid = false;

  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::vector<Warp*> short_of_registers;
  std::vector<std::byte> shared;
  std::vector<WordHistory> history;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<uint32_t, MemoryBarrier> barriers;
};

struct ActorInfo {
  enum Kind : uint8_t { copy, barrier_word, warp, loads, products, stores } kind;
  int block = 0;
  int number = 0;
};

/// Nobody ever learns that these two are done, so any access to their words is a fault.
constexpr Actor copy_in_flight = 0;
constexpr Actor barrier_storage = 1;

struct Cluster {
  std::vector<Block> blocks;
  int live_threads = 0;
  std::vector<ActorInfo> actors = {{ActorInfo::copy}, {ActorInfo::barrier_word}};
  Clock fenced;   ///< The writes that TMA and wgmma can see.
  Clock atomics;  ///< What its threads have released through global memory.

  // The cluster's barrier.
  int arrived = 0;
  uint32_t phase = 0;
  Clock gathered;
  Clock completed;
  Clock inits_gathered;  ///< From relaxed arrivals.
  std::vector<Thread*> waiting;

  Actor add_actor(ActorInfo info) {
    actors.push_back(info);
    return static_cast<Actor>(actors.size() - 1);
  }
};

/// A kernel without its type.
struct Grid {
  const void* kernel;
  size_t kernel_bytes;
  void (*body)(const void*);
  int threads;
  int registers;  ///< 0: as many as fit.
  int blocks_per_multiprocessor;
  Launch shape;
};

struct Machine {
  Grid grid;
  Continuation launcher;
  std::vector<std::unique_ptr<Cluster>> clusters;
  std::deque<Warp*> ready;
  std::vector<Thread*> paused;
  bool progressed = false;  ///< Whether an atomic has been written, or a thread has ended, since the last look.
  std::exception_ptr fault;
};

// One kernel runs at a time in a process.
inline std::unique_ptr<Machine> machine;
inline Thread* self = nullptr;

}  // namespace tegula::tile::host
