// Copies between global and shared memory by the threads themselves.
#include "tegula/tile/gather.h"

#include "harness.h"

namespace tegula::tile {
namespace {

// A ragged window goes into a tile; the whole tile goes to `seen`, and its ragged part to `target`.
template <int Bytes>
struct RoundTrip {
  using Tile = SharedTile<uint16_t, 24, 64>;
  static constexpr int threads = 5 * warp_size;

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

// Rows come from anywhere, or from nowhere. The tile is a part of a larger one, whose other rows stay as they are.
template <int Bytes, int Columns, int Warps>
struct GatherRows {
  using Whole = SharedTile<uint16_t, 32, Columns>;
  static constexpr int threads = Warps * warp_size;
  static constexpr int first = Bytes;
  static constexpr int columns = Columns - 3 * Bytes / 2;

  const uint16_t* source;
  uint16_t* whole;

  TEGULA_HOST_DEVICE static int row_of(int row) { return row % 5 == 3 ? -1 : row * 7 % 24; }

  TEGULA_DEVICE void operator()() const {
    const Whole tile{shared_memory()};
    fill_tile<threads>(tile, whole);
    const auto row_at = [&](int row) { return row_of(row) < 0 ? nullptr : source + row_of(row) * Columns; };
    gather_async<threads, Bytes>(tile.template part<24, Columns>(8, 0), row_at, first, first + columns, thread_index());
    commit_copies();
    wait_copies();
    drain_tile<threads>(whole, tile);
  }
};

template <int Bytes, int Columns, int Warps>
void check_gather() {
  using Kernel = GatherRows<Bytes, Columns, Warps>;
  const Buffer<uint16_t> source(23 * Columns + Kernel::first + Kernel::columns, random_bits(1));
  const Buffer<uint16_t> whole(32 * Columns);
  run(Kernel{source.data(), whole.data()}, {.shared_bytes = Kernel::Whole::bytes});
  for (int i = 0; i < 24 * Columns; ++i) {
    const int row = Kernel::row_of(i / Columns);
    const bool inside = row >= 0 && i % Columns < Kernel::columns;
    ASSERT_EQ(whole[8 * Columns + i], inside ? source[row * Columns + Kernel::first + i % Columns] : 0) << i;
    ASSERT_EQ(whole[i % (8 * Columns)], 0xffff) << i;
  }
}

TEST_F(KernelTest, GathersRowsOfSeveralPanels) { check_gather<16, 192, 2>(); }
TEST_F(KernelTest, GathersRowsOfNarrowPanels) { check_gather<4, 48, 3>(); }

TEST_F(KernelTest, CopiesTakeRowsThatRunBackwards) {
  const Buffer<uint16_t> source(24 * 64, random_bits(1));
  const Buffer<uint16_t> seen(24 * 64);
  run(RoundTrip<16>{{source.data() + 23 * 64, -64, 24, 64}, {}, seen.data()}, {.shared_bytes = 24 * 128});
  for (int i = 0; i < 24 * 64; ++i) ASSERT_EQ(seen[i], source[(23 - i / 64) * 64 + i % 64]) << i;
}

}  // namespace
}  // namespace tegula::tile
