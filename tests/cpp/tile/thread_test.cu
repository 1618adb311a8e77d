// How threads meet: in a warp, a block and a grid.
#include <numeric>

#include "harness.h"

namespace tegula::tile {
namespace {

struct Exchanges {
  static constexpr int threads = 2 * warp_size;
  static constexpr int results = 8;

  const int64_t* source;
  int64_t* out;

  TEGULA_DEVICE void operator()() const {
    const int64_t own = load_global(source + thread_index(), Reuse::none);
    prefetch_global(source);
    const int64_t found[results] = {shuffle(own, 5),
                                    shuffle_xor(own, 9),
                                    shuffle_up(own, 3),
                                    static_cast<int64_t>(ballot(own % 2 == 1)),
                                    reduce_lanes(own, Max{}),
                                    prefix_sum(own),
                                    reduce_lanes(lane_index() == 3 ? 1 : 0, Sum{}),
                                    permute_bytes(0x33221100, 0x77665544, own & 0x7777)};
    for (int i = 0; i < results; ++i) store_global(out + thread_index() * results + i, found[i]);
  }
};

TEST_F(KernelTest, LanesExchangeValues) {
  const Buffer<int64_t> source(Exchanges::threads,
                               [random = random_bits(1)](int) mutable { return random() * 0x10001; });
  const Buffer<int64_t> out(source.size() * Exchanges::results);
  run(Exchanges{source.data(), out.data()});
  for (int thread = 0; thread < Exchanges::threads; ++thread) {
    const int lane = thread % warp_size;
    const int64_t* warp = &source[thread - lane];
    int64_t votes = 0;
    int64_t bytes = 0;
    for (int i = 0; i < warp_size; ++i) votes |= warp[i] % 2 << i;
    for (int i = 0; i < 4; ++i) bytes |= (warp[lane] >> 4 * i & 7) * 0x11 << 8 * i;
    const auto found = out.subspan(thread * Exchanges::results, Exchanges::results);
    EXPECT_EQ(std::vector(found.begin(), found.end()),
              (std::vector<int64_t>{warp[5], warp[lane ^ 9], warp[lane < 3 ? lane : lane - 3], votes,
                                    *std::max_element(warp, warp + warp_size),
                                    std::accumulate(warp, warp + lane + 1, int64_t{0}), 1, bytes}));
  }
}

// Blocks take tickets, and each ticket adds its number to the sum of the one before it.
struct Chain {
  static constexpr int threads = warp_size;
  static constexpr int tickets = 40;

  int* counters;  // The next ticket, the last block, then a flag for each ticket.
  int* sums;

  TEGULA_DEVICE void operator()() const {
    allow_next_grid();
    wait_for_previous_grid();
    forget_cached_loads();
    if (lane_index() != 0) return;
    Atomic<int>(counters[1]).fetch_max(block_index() + block_count(), memory_order_relaxed);
    int* flags = counters + 2;
    while (true) {
      const int ticket = Atomic<int>(counters[0]).fetch_add(1, memory_order_relaxed);
      if (ticket >= tickets) return;
      while (ticket > 0 && Atomic<int>(flags[ticket - 1]).load(memory_order_acquire) == 0) pause();
      store_global(sums + ticket, ticket + (ticket > 0 ? load_global(sums + ticket - 1) : 0));
      Atomic<int>(flags[ticket]).store(1, memory_order_release);
    }
  }
};

TEST_F(KernelTest, BlocksWaitForEarlierTickets) {
  const Buffer<int> counters(2 + Chain::tickets);
  const Buffer<int> sums(Chain::tickets);
  clear_memory(counters.data(), counters.size_bytes(), nullptr);
  run(Chain{counters.data(), sums.data()}, {.blocks = 0});
  EXPECT_EQ(counters[0], 0);
  run(Chain{counters.data(), sums.data()}, {.blocks = 6, .overlap_previous = true});
  EXPECT_EQ(counters[0], Chain::tickets + 6);
  EXPECT_EQ(counters[1], 11);
  for (int i = 0; i < Chain::tickets; ++i) EXPECT_EQ(sums[i], i * (i + 1) / 2);
}

TEST_F(KernelTest, ImpossibleLaunchesThrow) {
  EXPECT_THROW(launch(Chain{}, {.blocks = int64_t{1} << 31}), InvalidArgument);
  EXPECT_THROW(launch(Chain{}, {.shared_bytes = 1 << 20}), DeviceError);
}

}  // namespace
}  // namespace tegula::tile
