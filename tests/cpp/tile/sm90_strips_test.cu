// Shared tiles taken a few strips at a time.
#include "tegula/tile/strips.h"

#include "harness.h"

namespace tegula::tile {
namespace {

// Multiplies a tile's first two strips by their transpose, and reverses the order of its strips.
struct StripMoves {
  using Tile = SharedTile<bf16, 64, 64>;
  static constexpr int threads = warpgroup_size;

  const bf16* source;
  float* product;  // [64][64]
  bf16* reversed;

  TEGULA_DEVICE void operator()() const {
    const Tile tile{shared_memory()};
    const Tile other{tile.base + Tile::bytes};
    fill_tile<threads>(tile, source);

    Accumulator<64, 64, warpgroup_warps> sums;
    const auto middle = section<64, 32>(tile, 0, 16);
    start_product(sums, middle, transposed(middle), false);
    commit_products();
    wait_products(sums);
    for_each(sums, [&](int row, int column, float value) { product[row * 64 + column] = value; });

    for (int index = 0; index < 4; ++index) Strips(other).store(3 - index, Strips(tile).load(index));
    drain_tile<threads>(reversed, other);
  }
};

TEST_F(KernelTest, StripsMoveAndMultiply) {
  const Buffer<bf16> source(4096, small_integers<bf16>(1));
  const Buffer<float> product(4096);
  const Buffer<bf16> reversed(4096);
  run(StripMoves{source.data(), product.data(), reversed.data()}, {.shared_bytes = 2 * StripMoves::Tile::bytes});
  for (int i = 0; i < 4096; ++i) {
    float expected = 0;
    for (int k = 16; k < 48; ++k) expected += to_float(source[i / 64 * 64 + k]) * to_float(source[i % 64 * 64 + k]);
    ASSERT_EQ(product[i], expected) << i;
    ASSERT_EQ(to_float(reversed[i]), to_float(source[i ^ 48])) << i;
  }
}

}  // namespace
}  // namespace tegula::tile
