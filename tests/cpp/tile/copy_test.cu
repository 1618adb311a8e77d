// Copies between global and shared memory by the threads themselves.
#include "harness.h"

namespace tegula::tile {
namespace {

// A ragged window goes into a tile; the whole tile goes to `seen`, and its ragged part to `target`.
template <int Bytes>
struct RoundTrip {
  using Tile = SharedTile<uint16_t, 24, 64>;
  static constexpr int threads = 160;

  Window<const uint16_t> source;
  Window<uint16_t> target;
  uint16_t* seen;

  TEGULA_DEVICE void operator()() const {
    const Tile tile{shared_memory()};
    load_async<threads, Bytes, 16 * Bytes>(tile, source, thread_index());
    commit_copies();
    wait_copies();
    drain_tile<threads>(seen, tile);
    store<threads, Bytes>(target, tile, thread_index());
  }
};

template <int Bytes>
void check_round_trip() {
  // Rows are aligned to `Bytes` and no more, and the last ends where the buffer does.
  constexpr int rows = 19;
  constexpr int columns = 45;
  constexpr int pitch = 48 + Bytes / 2;
  const Buffer<uint16_t> source((rows - 1) * pitch + columns, random_bits(1));
  const Buffer<uint16_t> target(24 * pitch);
  const Buffer<uint16_t> seen(24 * 64);
  run(RoundTrip<Bytes>{{source.data(), pitch, rows, columns}, {target.data(), pitch, rows, columns}, seen.data()},
      {.shared_bytes = RoundTrip<Bytes>::Tile::bytes});
  for (int row = 0; row < 24; ++row) {
    for (int column = 0; column < pitch; ++column) {
      const bool inside = row < rows && column < columns;
      const int at = row * pitch + column;
      ASSERT_EQ(seen[row * 64 + column], inside ? source[at] : 0) << row << ", " << column;
      ASSERT_EQ(target[at], inside ? source[at] : 0xffff) << row << ", " << column;
    }
  }
}

TEST_F(KernelTest, CopiesOfFourBytesFillWithZeros) { check_round_trip<4>(); }
TEST_F(KernelTest, CopiesOfEightBytesFillWithZeros) { check_round_trip<8>(); }
TEST_F(KernelTest, CopiesOfSixteenBytesFillWithZeros) { check_round_trip<16>(); }

// Each thread copies three words: two in groups of their own, and one that reports to a barrier. Odd threads skip the
// second.
template <bool Include>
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
    if constexpr (Include) {
      landed.include_copies();
      landed.arrive();
    } else {
      landed.arrive_after_copies();
    }
    landed.wait(0);
    store_global(out + 3 * threads - 1 - own, words.load(3 * threads - 1 - own), Reuse::none);
  }
};

template <bool Include>
void check_groups() {
  const Buffer<int> source(3 * 64, random_bits(1));
  const Buffer<int> out(3 * 64);
  run(CopyGroups<Include>{source.data(), out.data()}, {.shared_bytes = 1024});
  for (int i = 0; i < 3 * 64; ++i) ASSERT_EQ(out[i], i / 64 == 1 && i % 2 == 1 ? 0 : source[i]) << i;
}

TEST_F(KernelTest, CopiesLandByGroupOrByArrival) { check_groups<false>(); }
TEST_F(KernelTest, CopiesLandWithThePhaseThatIncludesThem) { check_groups<true>(); }

}  // namespace
}  // namespace tegula::tile
