// Kept addresses reach the same elements as those that are worked out at each use.
#include "tegula/tile/whole_pieces.h"

#include "harness.h"

namespace tegula::tile {
namespace {

// A window goes a tile at a time through the second of two stages, where each tile is transposed into a third.
template <Factor Side>
struct TransposeTiles {
  using Tile = SharedTile<f16, 64, 64>;
  static constexpr int threads = warp_size;

  Window<f16> source;
  Window<f16> target;

  TEGULA_DEVICE void operator()() const {
    const Tile first{shared_memory()};
    const WholePieces<threads, Tile> reads(first, source.columns, thread_index());
    const WholePieces<threads, Tile> writes(first, target.columns, thread_index());
    const KeptTile<Transposed<Tile>, Side> turned(transposed(first));
    const KeptTile<Tile> plain(first);
    f16* from = reads.position(source.corner, source.row_stride);
    f16* to = writes.position(target.corner, target.row_stride);
    for (int top = 0; top < target.rows; top += Tile::rows) {
      reads.load_async(Tile::bytes, from, source.row_stride, source.rows - top);
      commit_copies();
      wait_copies();
      sync_warp();
      TEGULA_UNROLL
      for (int block = 0; block < 4; ++block) {
        Operand<f16, 32, 32> part;
        (turned + Tile::bytes).load(part, block / 2 * 32, block % 2 * 32);
        (plain + 2 * Tile::bytes).store(part, block / 2 * 32, block % 2 * 32);
      }
      sync_warp();
      writes.store(2 * Tile::bytes, to, target.row_stride, target.rows - top);
    }
  }
};

template <Factor Side>
void check_transposed_tiles() {
  constexpr int pitch = 72;
  constexpr int rows = 101;
  constexpr int columns = 40;
  constexpr int target_rows = 115;
  constexpr int target_columns = 56;
  const Buffer<uint16_t> source((rows - 1) * pitch + columns, random_bits(1));
  const Buffer<uint16_t> target(128 * pitch);
  run(TransposeTiles<Side>{{reinterpret_cast<f16*>(source.data()), pitch, rows, columns},
                           {reinterpret_cast<f16*>(target.data()), pitch, target_rows, target_columns}},
      {.shared_bytes = 3 * TransposeTiles<Side>::Tile::bytes});
  for (int row = 0; row < 128; ++row) {
    for (int column = 0; column < pitch; ++column) {
      const int from_row = row / 64 * 64 + column;
      const int loaded = from_row < rows && row % 64 < columns ? source[from_row * pitch + row % 64] : 0;
      const bool written = row < target_rows && column < target_columns;
      ASSERT_EQ(target[row * pitch + column], written ? loaded : 0xffff) << row << ", " << column;
    }
  }
}

TEST_F(KernelTest, KeptTilesMoveLeftFactors) { check_transposed_tiles<Factor::left>(); }
TEST_F(KernelTest, KeptTilesMoveRightFactors) { check_transposed_tiles<Factor::right>(); }

// Two warps copy a window into the second of two tiles, and read its right half.
struct ReadFloats {
  using Tile = SharedTile<float, 32, 64>;
  static constexpr int threads = 2 * warp_size;

  Window<float> source;
  float* target;

  TEGULA_DEVICE void operator()() const {
    const KeptFloats<Tile, 2> floats(Tile{shared_memory()});
    load_whole_pieces<threads>(Tile{shared_memory() + Tile::bytes}, source, thread_index());
    commit_copies();
    wait_copies();
    sync_block();
    Accumulator<32, 32, 2> part;
    floats.load(part, Tile::bytes, 32);
    for_each(part, [&](Row row, Column column, float value) { store_global(target + row * 32 + column, value); });
  }
};

TEST_F(KernelTest, KeptFloatsReadWholePieces) {
  constexpr int pitch = 60;
  constexpr int rows = 27;
  constexpr int columns = 52;
  const Buffer<float> source((rows - 1) * pitch + columns, [](int i) { return static_cast<float>(i); });
  const Buffer<float> target(32 * 32);
  run(ReadFloats{{source.data(), pitch, rows, columns}, target.data()}, {.shared_bytes = 2 * ReadFloats::Tile::bytes});
  for (int row = 0; row < 32; ++row) {
    for (int column = 32; column < 64; ++column) {
      const float expected = row < rows && column < columns ? source[row * pitch + column] : 0;
      ASSERT_EQ(target[row * 32 + column - 32], expected) << row << ", " << column;
    }
  }
}

}  // namespace
}  // namespace tegula::tile
