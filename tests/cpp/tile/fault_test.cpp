// Planted faults. Each kernel is right without its fault, and the host target names the fault when it is there.
#include <functional>

#include "harness.h"

namespace tegula::tile {
namespace {

/// Only the host target can run a kernel that holds references.
template <int Threads>
struct Closure {
  static constexpr int threads = Threads;

  const std::function<void()>* body;

  void operator()() const { (*body)(); }
};

template <int Threads = 64>
void run_closure(const std::function<void()>& body, const Launch& shape = {.shared_bytes = 1024}) {
  run(Closure<Threads>{&body}, shape);
}

/// The message of the error that `work` throws.
std::string fault_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const DeviceError& error) {
    return error.what();
  }
  return "no fault";
}

testing::AssertionResult says(const std::string& message, std::string_view expected) {
  return testing::AssertionResult(message.find(expected) != std::string::npos) << message;
}

template <int Threads = 64>
testing::AssertionResult reports(std::string_view expected, const std::function<void()>& body,
                                 const Launch& shape = {.shared_bytes = 1024}) {
  return says(fault_of([&] { run_closure<Threads>(body, shape); }), expected);
}

enum class Plant : uint8_t {
  nothing,
  no_copy_wait,
  no_copy_commit,
  no_fence,
  no_block_barrier,
  no_load_wait,
  no_stage_wait,
  no_product_wait,
  early_release,
  no_release,
  too_few_bytes,
  too_many_bytes,
  no_store_barrier,
  no_store_wait,
  wrong_swizzle,
  early_read,
};

// out = a x b^T, summed over three turns. copy_async loads b once, a producer loads a by TMA into a single stage, and
// TMA stores the result.
struct Pipeline {
  using Tile = SharedTile<bf16, 64, 64>;
  using Result = SharedTile<float, 64, 64>;
  static constexpr int threads = warpgroup_size + warp_size;
  static constexpr int turns = 3;

  TmaView<Tile, 2> a;
  TmaView<Result, 2> out;
  const bf16* b;
  Plant plant;

  const Tile left{shared_memory()};
  const Tile right{left.base + Tile::bytes};
  const Result result{right.base + Tile::bytes};
  const Barrier full{result.base + Result::bytes};
  const Barrier empty{full.address + Barrier::bytes};

  void operator()() const {
    if (thread_index() == 0) {
      full.init(1);
      empty.init(warpgroup_warps);
    }
    sync_block();
    load_async<threads>(right, Window<const bf16>{b, 64, 64, 64}, thread_index());
    if (plant != Plant::no_copy_commit) commit_copies();
    if (plant != Plant::no_copy_wait) wait_copies();
    if (plant != Plant::no_fence) fence_shared_for_async();
    if (plant != Plant::no_block_barrier) sync_block();
    if (thread_index() < warpgroup_size) consume();
    if (thread_index() == warpgroup_size) produce();
  }

  void produce() const {
    for (int turn = 0; turn < turns; ++turn) {
      if (plant != Plant::no_stage_wait) empty.wait((turn + 1) % 2);
      full.arrive_and_expect(Tile::bytes + (plant == Plant::too_many_bytes  ? 16
                                            : plant == Plant::too_few_bytes ? -16
                                                                            : 0));
      tma_load(left, a, {0, 64 * turn}, full);
    }
  }

  void consume() const {
    Accumulator<64, 64, warpgroup_warps> sums{};
    Accumulator<64, 64, warpgroup_warps> early{};
    for (int turn = 0; turn < turns; ++turn) {
      if (plant != Plant::no_load_wait) full.wait(turn % 2);
      if (plant == Plant::wrong_swizzle) {
        start_product(sums, SharedTile<bf16, 64, 64, 64>{left.base}, transposed(right));
      } else {
        start_product(sums, left, transposed(right));
      }
      commit_products();
      if (plant == Plant::early_read) early = sums;
      if (plant == Plant::early_release) empty.arrive_warp();
      if (plant != Plant::no_product_wait) wait_products(sums);
      if (plant != Plant::early_release && plant != Plant::no_release) empty.arrive_warp();
    }
    store(result, plant == Plant::early_read ? early : sums);
    fence_shared_for_async();
    if (plant != Plant::no_store_barrier) sync_threads(1, warpgroup_size);
    if (thread_index() != 0) return;
    tma_store(out, {0, 0}, result);
    commit_stores();
    if (plant != Plant::no_store_wait) wait_stores_read();
  }
};

/// A fault's message, or else how the result turned out.
std::string outcome(Plant plant) {
  constexpr int depth = 64 * Pipeline::turns;
  const Buffer<bf16> a(64 * depth, small_integers<bf16>(1));
  const Buffer<bf16> b(64 * 64, small_integers<bf16>(2));
  const Buffer<float> out(64 * 64);
  const Pipeline kernel{
      {{a.data(), {64, depth}, {depth, 1}}, 0}, {{out.data(), {64, 64}, {64, 1}}, 0}, b.data(), plant};
  if (auto fault = fault_of([&] { run(kernel, {.shared_bytes = 33 * 1024}); }); fault != "no fault") return fault;
  for (int i = 0; i < 64 * 64; ++i) {
    double sum = 0;
    for (int k = 0; k < depth; ++k) sum += to_float(a[i / 64 * depth + k]) * to_float(b[i % 64 * 64 + k % 64]);
    if (out[i] != sum) return std::isnan(out[i]) ? "poison" : "wrong";
  }
  return "right";
}

TEST(PlantedFault, NoneIsRight) { EXPECT_EQ(outcome(Plant::nothing), "right"); }

TEST(PlantedFault, RemovedWaits) {
  EXPECT_TRUE(says(outcome(Plant::no_copy_wait), "a copy_async to it has not been waited for"));
  EXPECT_TRUE(says(outcome(Plant::no_copy_commit), "a copy_async to it has not been waited for"));
  EXPECT_TRUE(says(outcome(Plant::no_load_wait), "race: "));
  EXPECT_TRUE(says(outcome(Plant::no_stage_wait), "race: a TMA load"));
  EXPECT_TRUE(says(outcome(Plant::no_product_wait), "a product of warpgroup 0 reads it"));
  EXPECT_TRUE(says(outcome(Plant::early_release), "a product of warpgroup 0 reads it"));
  EXPECT_TRUE(says(outcome(Plant::no_store_wait), "the block ends while a TMA store of thread 0"));
  EXPECT_EQ(outcome(Plant::early_read), "poison");
}

TEST(PlantedFault, MissingBarriers) {
  EXPECT_TRUE(says(outcome(Plant::no_block_barrier), "wrote it, with no barrier between"));
  EXPECT_TRUE(says(outcome(Plant::no_store_barrier), "race: "));
  EXPECT_TRUE(says(outcome(Plant::no_fence), "missing fence: wgmma"));
}

TEST(PlantedFault, WrongSwizzle) { EXPECT_EQ(outcome(Plant::wrong_swizzle), "wrong"); }

TEST(PlantedFault, WrongCounts) {
  const std::string stuck = outcome(Plant::no_release);
  EXPECT_TRUE(says(stuck, "deadlock:\n  block 0, threads 0-127 wait for the mbarrier at byte 32768\n"));
  EXPECT_TRUE(says(stuck, "the mbarrier at byte 32776: phase 0 lacks 4 of 4 arrivals"));
  EXPECT_TRUE(says(outcome(Plant::too_many_bytes), "lacks 0 of 1 arrivals and 16 bytes"));
  EXPECT_TRUE(says(outcome(Plant::too_few_bytes), "16 bytes more than its phase expects"));
}

const SharedArray<int> words{shared_memory()};

TEST(HostTarget, FindsRacesThatDidNotChangeTheResult) {
  const auto read_after_write = [](int writer, int reader) {
    return [=] {
      if (thread_index() == writer) words.store(0, 1);
      if (thread_index() == reader) (void)words.load(0);
    };
  };
  EXPECT_TRUE(reports("thread 32: race: load_shared touches byte 0", read_after_write(0, 32)));
  EXPECT_TRUE(reports("warp 0 of block 0 read it", read_after_write(32, 0)));
  EXPECT_TRUE(reports("warp 0 of block 0 wrote it", read_after_write(0, 1)));
  EXPECT_TRUE(reports("race: store_shared", [] { words.store(0, thread_index()); }));
  EXPECT_TRUE(reports("no fault", read_after_write(3, 3)));
}

TEST(HostTarget, AllowsHarmlessSharing) {
  EXPECT_TRUE(reports("no fault", [] { words.store(0, 7); }));
  EXPECT_TRUE(reports("no fault", [] { store_shared(shared_memory() + thread_index(), uint8_t(thread_index())); }));
}

TEST(HostTarget, TakesAFenceAnywhereBetweenTheWriteAndItsReader) {
  const Buffer<int> out(4);
  const auto fence_in_reader = [&](bool after_barrier) {
    return [&out, after_barrier] {
      if (thread_index() == 0) words.store(0, 1);
      if (thread_index() == 32 && !after_barrier) fence_shared_for_async();
      sync_block();
      if (thread_index() != 32) return;
      if (after_barrier) fence_shared_for_async();
      bulk_store(out.data(), words.base, 16);
      commit_stores();
      wait_stores_read();
    };
  };
  EXPECT_TRUE(reports("no fault", fence_in_reader(true)));
  EXPECT_TRUE(reports("missing fence: a TMA store", fence_in_reader(false)));
}

TEST(HostTarget, OrdersThroughALoadWhatCameBeforeIt) {
  const Buffer<int> data(8);
  const Barrier landed{words.at(4)};
  EXPECT_TRUE(reports("no fault", [&] {
    if (thread_index() == 0) landed.init(1);
    sync_block();
    if (thread_index() == 0) {
      bulk_store(data.data(), words.base, 16);
      commit_stores();
      landed.arrive_and_expect(16);
      wait_stores_read();
      bulk_load(words.base, data.data() + 4, 16, landed);
    }
    landed.wait(0);
    if (thread_index() == 32) words.store(0, 1);
  }));
}

TEST(HostTarget, PoisonsSharedMemory) {
  for (int launches = 0; launches < 2; ++launches) {
    run_closure<1>([] {
      EXPECT_TRUE(std::isnan(load_shared<float>(shared_memory())));
      store_shared(shared_memory(), 1.0F);
    });
  }
}

TEST(HostTarget, LandsAStoreOnlyAtItsWait) {
  const Buffer<int> out(4, [](int) { return 0; });
  run_closure<1>([&] {
    store_shared(shared_memory(), Vector<int, 4>{5, 5, 5, 5});
    fence_shared_for_async();
    bulk_store(out.data(), shared_memory(), 16);
    commit_stores();
    wait_stores_read();
    EXPECT_EQ(out[0], -1);
    wait_stores();
    EXPECT_EQ(out[0], 5);
  });
}

TEST(HostTarget, ChecksBoundsAndAlignment) {
  const Buffer<int> data(10);
  EXPECT_TRUE(reports("at byte 1024 of shared memory, which has 1024", [] { (void)words.load(256); }));
  EXPECT_TRUE(reports("at byte -4 of shared memory", [] { words.store(-1, 0); }));
  EXPECT_TRUE(reports("misaligned: load_shared", [] { load_shared<uint64_t>(words.at(1)); }));
  EXPECT_TRUE(reports("at byte 40 of the nearest buffer", [&] { load_global(data.data() + thread_index()); }));
  EXPECT_TRUE(reports("at byte -4 of the nearest buffer", [&] { store_global(data.data() - 1, 0); }));
  EXPECT_TRUE(reports("out of bounds: copy_async", [&] { copy_async<16>(words.base, data.data() + 8); }));
  EXPECT_TRUE(reports("misaligned: copy_async", [&] { copy_async<8>(words.base, data.data() + 1); }));
  EXPECT_TRUE(reports("misaligned: a bulk copy", [&] { bulk_store(data.data(), words.base, 24); }));
  EXPECT_TRUE(reports("names rank 1 in a cluster of 1", [] { load_shared<int>(in_block(words.base, 1)); }));
}

TEST(HostTarget, ChecksTma) {
  using Tile = SharedTile<int, 8, 8>;
  struct Fetch {
    enum : uint8_t { threads = 1 };

    TmaView<Tile, 2> view;
    int column = 0;
    int offset = 0;

    void operator()() const {
      const Barrier landed{shared_memory() + 512};
      landed.init(1);
      landed.arrive_and_expect(Tile::bytes);
      tma_load(Tile{shared_memory() + offset}, view, {0, column}, landed);
      landed.wait(0);
    }
  };
  const Buffer<int> data(64);
  const auto fetch = [&](const GlobalTensor<int, 2>& tensor, int column = 0, int offset = 0) {
    return fault_of([&] { run(Fetch{{tensor, 0}, column, offset}, {.shared_bytes = 1024}); });
  };
  const GlobalTensor<int, 2> legal{data.data(), {8, 8}, {8, 1}};
  EXPECT_EQ(fetch(legal), "no fault");
  EXPECT_TRUE(says(fetch({data.data() + 1, {7, 8}, {8, 1}}), "illegal TMA descriptor: the address"));
  EXPECT_TRUE(says(fetch({data.data(), {8, 7}, {7, 1}}), "illegal TMA descriptor: a stride"));
  EXPECT_TRUE(says(fetch({data.data(), {0, 8}, {8, 1}}), "illegal TMA descriptor: a size"));
  EXPECT_TRUE(says(fetch({data.data(), {8, 8}, {12, 1}}), "out of bounds: TMA"));
  EXPECT_TRUE(says(fetch(legal, 1), "misaligned: a TMA box"));
  EXPECT_TRUE(says(fetch(legal, 0, 64), "misaligned: a TMA load"));
}

TEST(HostTarget, ChecksBarriers) {
  const Barrier barrier{shared_memory()};
  EXPECT_TRUE(reports("used before its init", [&] { barrier.arrive(); }));
  EXPECT_TRUE(reports("initialized it, with no barrier between", [&] {
    if (thread_index() == 0) barrier.init(64);
    barrier.arrive();
  }));
  EXPECT_TRUE(reports<1>("it holds an mbarrier", [&] {
    barrier.init(1);
    words.store(1, 0);
  }));
}

TEST(HostTarget, KnowsThatARelaxedArrivalPublishesNoData) {
  EXPECT_TRUE(reports("race: load_shared", [] {
    words.store(thread_index(), 0);
    arrive_cluster_relaxed();
    wait_cluster();
    (void)words.load(63 - thread_index());
  }));
}

TEST(HostTarget, ReportsWhatWouldHang) {
  const Buffer<int> flag(1);
  EXPECT_TRUE(reports("threads 0-63 wait for named barrier 2", [] { sync_threads(2, 96); }));
  EXPECT_TRUE(reports("threads 0-63 wait for a change in the memory", [&] {
    while (Atomic<int>(flag[0]).load(memory_order_acquire) != 0) pause();
  }));
  EXPECT_TRUE(reports("divergence", [] {
    if (lane_index() == 0) warp_index();
    sync_block();
  }));
  EXPECT_TRUE(reports<384>("wait for a register count of 240",
                           [] { thread_index() < warpgroup_size ? shrink_registers<40>() : grow_registers<240>(); }));
}

TEST(HostTarget, HoldsOnlyAsManyBlocksAsFit) {
  const Buffer<int> count(1);
  const auto meet = [&](int blocks) {
    count[0] = 0;
    const auto body = [&] {
      Atomic<int>(count[0]).fetch_add(1);
      while (Atomic<int>(count[0]).load() < blocks) pause();
    };
    return fault_of([&] { run_closure<1>(body, {.blocks = blocks}); });
  };
  EXPECT_EQ(meet(host::emulator.multiprocessors), "no fault");
  EXPECT_TRUE(says(meet(host::emulator.multiprocessors + 1), "deadlock"));
}

TEST(HostTarget, ChecksTheLifetimesOfBlocksAndGrids) {
  const Buffer<int> data(1);
  const auto peek = [] { cluster_rank() == 1 ? load_shared<int>(in_block(words.base, 0)) : 0; };
  EXPECT_TRUE(reports("block 0, which has ended", peek, {.blocks = 2, .shared_bytes = 16, .cluster = 2}));
  EXPECT_TRUE(
      reports("never calls wait_for_previous_grid", [&] { load_global(data.data()); }, {.overlap_previous = true}));
}

TEST(HostTarget, CountsBankConflicts) {
  const auto count = [](const std::function<void()>& body) {
    host::emulator = {.count_banks = true};
    run_closure<32>(body, {.shared_bytes = 4096});
    const host::BankCounts counts = std::exchange(host::emulator, {}).banks;
    return std::pair<int, int>(counts.passes, counts.conflicts);
  };
  EXPECT_EQ(count([] { (void)words.load(lane_index()); }), std::pair(1, 0));
  EXPECT_EQ(count([] { (void)words.load(5); }), std::pair(1, 0));
  EXPECT_EQ(count([] { words.store(2 * lane_index(), 0); }), std::pair(2, 1));
  EXPECT_EQ(count([] { (void)words.load(32 * lane_index()); }), std::pair(32, 31));
  EXPECT_EQ(count([] { load_shared<Vector<int, 4>>(words.at(4 * lane_index())); }), std::pair(4, 0));
  EXPECT_EQ(count([] {
              uint32_t held[4];
              arch::load_matrices<false>(held, words.at(32 * lane_index()));
            }),
            std::pair(32, 28));
}

}  // namespace
}  // namespace tegula::tile
