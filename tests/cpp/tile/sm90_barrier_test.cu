// The ways to meet that portable kernels lack: named barriers, clusters, and copies that report to an mbarrier.
#include "harness.h"

namespace tegula::tile {
namespace {

// Warp 1 hands values to warp 0, and warp 2 ends before the block's barrier.
struct HandOver {
  static constexpr int threads = 3 * warp_size;

  int* out;

  TEGULA_DEVICE void operator()() const {
    const SharedArray<int> words{shared_memory()};
    const int warp = warp_index();
    const int lane = lane_index();
    if (warp == 2) return;
    if (warp == 1) {
      words.store(lane, 7 * lane);
      sync_roles(3, 2 * warp_size);
    } else {
      sync_roles(3, 2 * warp_size);
      const int mirrored = words.load(warp_size - 1 - lane);
      sync_warp();
      words.store(lane, mirrored + 1);
    }
    sync_block();
    if (warp == 1) store_global(out + lane, words.load(lane));
  }
};

TEST_F(KernelTest, NamedBarriersOrderSomeWarps) {
  const Buffer<int> out(warp_size);
  run(HandOver{out.data()}, {.shared_bytes = 256});
  for (int i = 0; i < warp_size; ++i) EXPECT_EQ(out[i], 7 * (warp_size - 1 - i) + 1);
}

// In round r, only thread r votes yes. The last round has no such thread.
struct LoneVotes {
  static constexpr int voters = 2 * warp_size;
  static constexpr int threads = voters + warp_size;

  int* yeses;

  TEGULA_DEVICE void operator()() const {
    if (thread_index() >= voters) return;
    int count = 0;
    for (int round = 0; round <= voters; ++round) count += any_of_threads(2, voters, thread_index() == round) ? 1 : 0;
    store_global(yeses + thread_index(), count);
  }
};

TEST_F(KernelTest, NamedBarriersTellAllOfOneVote) {
  const Buffer<int> yeses(LoneVotes::voters);
  run(LoneVotes{yeses.data()});
  for (const int count : yeses) EXPECT_EQ(count, LoneVotes::voters);
}

// Each block writes to the next one's memory and arrives at its barrier, then reads what the one after that received.
struct Neighbours {
  static constexpr int threads = warp_size;
  static constexpr int cluster = 4;

  int* out;

  TEGULA_DEVICE void operator()() const {
    const SharedArray<int> words{shared_memory()};
    const Barrier written{words.at(threads)};
    const Shared own = words.at(thread_index());
    const int next = (cluster_rank() + 1) % cluster;
    if (thread_index() == 0) written.init(threads);
    arrive_cluster_relaxed();
    wait_cluster();
    store_shared(in_block(own, next), block_index() * 100 + thread_index());
    written.arrive_in_block(next);
    written.wait_for_cluster(0);
    const int received = load_shared<int>(own);
    sync_cluster();
    const int fetched = load_shared<int>(in_block(own, (next + 1) % cluster));
    arrive_cluster();
    store_global(out + block_index() * threads + thread_index(), received * 1000 + fetched);
    wait_cluster();
  }
};

TEST_F(KernelTest, BlocksOfAClusterShareMemory) {
  const Buffer<int> out(8 * warp_size);
  run(Neighbours{out.data()}, {.blocks = 8, .shared_bytes = 512, .cluster = 4});
  for (int i = 0; i < std::ssize(out); ++i) {
    const int block = i / warp_size;
    const auto sent_by = [&](int step) { return (block / 4 * 4 + (block + step) % 4) * 100 + i % warp_size; };
    ASSERT_EQ(out[i], sent_by(3) * 1000 + sent_by(1)) << i;
  }
}

// Each thread copies three words: two in groups of their own, and one that reports to a barrier. Odd threads skip the
// second.
struct CopyGroups {
  static constexpr int threads = 64;

  const int* source;
  int* out;

  TEGULA_DEVICE void operator()() const {
    const SharedArray<int> words{shared_memory()};
    const Barrier landed{words.at(3 * threads)};
    const int own = thread_index();
    if (own == 0) landed.init(threads);
    sync_block();
    for (int at = own; at < 2 * threads; at += threads) {
      copy_async<4>(words.at(at), source + at, at >= threads && own % 2 == 1 ? 0 : 4);
      commit_copies();
    }
    wait_copies<1>();
    store_global(out + own, words.load(own));
    wait_copies<0>();
    store_global(out + threads + own, words.load(threads + own));

    copy_async<4>(words.at(2 * threads + own), source + 2 * threads + own);
    landed.include_copies();
    landed.arrive();
    landed.wait(0);
    store_global(out + 3 * threads - 1 - own, words.load(3 * threads - 1 - own), Reuse::none);
  }
};

TEST_F(KernelTest, CopiesLandByGroupOrWithThePhaseThatIncludesThem) {
  const Buffer<int> source(3 * 64, random_bits(1));
  const Buffer<int> out(3 * 64);
  run(CopyGroups{source.data(), out.data()}, {.shared_bytes = 1024});
  for (int i = 0; i < 3 * 64; ++i) ASSERT_EQ(out[i], i / 64 == 1 && i % 2 == 1 ? 0 : source[i]) << i;
}

TEST_F(KernelTest, ClustersMustDivideTheGrid) {
  EXPECT_THROW(launch(HandOver{}, {.blocks = 3, .cluster = 2}), DeviceError);
}

}  // namespace
}  // namespace tegula::tile
