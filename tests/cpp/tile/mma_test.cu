// A warp's products, which prove the lane maps against plain arithmetic.
#include "harness.h"

namespace tegula::tile {
namespace {

// out = (a x b^T / 16) x b, where the first result is a factor of the second. With `Flip`, a is stored transposed.
template <class T, bool Flip, int Swizzle>
struct Chained {
  using Element = T;
  using Square = SharedTile<T, 64, 64, Swizzle>;
  using B = SharedTile<T, 32, 64, Swizzle>;
  static constexpr int threads = 2 * warp_size;
  static constexpr bool flip = Flip;

  const T* a;
  const T* b;
  float* out;

  TEGULA_DEVICE void operator()() const {
    const Square left{shared_memory()};
    const B right{left.base + Square::bytes};
    fill_tile<threads>(left, a);
    fill_tile<threads>(right, b);

    Operand<T, 64, 64, 2> first;
    Operand<T, 32, 64> second;
    Accumulator<64, 32, 2> scores{};
    load(first, flipped<Flip>(left));
    load_right(second, right);
    mma(scores, first, second);

    Operand<T, 64, 32, 2> weights;
    Operand<T, 64, 32> values;
    Accumulator<64, 64, 2> sums{};
    generate(weights, [&](Row row, Column column) { return scores(row, column) / 16; });
    load_right(values, transposed(right));
    mma(sums, weights, values);
    for_each(sums, [&](int row, int column, float value) { store_global(out + row * 64 + column, value); });
  }
};

template <class Kernel>
class ChainTest : public KernelTest {};

using Chains = testing::Types<Chained<bf16, false, 64>, Chained<f16, true, 128>>;
TYPED_TEST_SUITE(ChainTest, Chains);

TYPED_TEST(ChainTest, EqualsPlainArithmetic) {
  using T = typename TypeParam::Element;
  const Buffer<T> a(64 * 64, small_integers<T>(1));
  const Buffer<T> b(32 * 64, small_integers<T>(2));
  const Buffer<float> out(64 * 64);
  run(TypeParam{a.data(), b.data(), out.data()}, {.shared_bytes = TypeParam::Square::bytes + TypeParam::B::bytes});

  std::vector<float> expected(out.size());
  for (int row = 0; row < 64; ++row) {
    for (int n = 0; n < 32; ++n) {
      float score = 0;
      for (int k = 0; k < 64; ++k) {
        score += to_float(a[TypeParam::flip ? k * 64 + row : row * 64 + k]) * to_float(b[n * 64 + k]);
      }
      const float weight = to_float(from_float<T>(score / 16));
      for (int column = 0; column < 64; ++column) expected[row * 64 + column] += weight * to_float(b[n * 64 + column]);
    }
  }
  for (size_t i = 0; i < out.size(); ++i) ASSERT_EQ(out[i], expected[i]) << i;
}

// A tile goes through shared memory and then through global memory.
struct Stashes {
  static constexpr int threads = warp_size;

  float* aside;
  float* out;

  TEGULA_DEVICE void operator()() const {
    Accumulator<32, 48> tiles[3];
    for_each(tiles[0], [](int row, int column, float& value) { value = static_cast<float>(row * 48 + column); });
    stash(shared_memory(), tiles[0]);
    unstash(tiles[1], shared_memory());
    stash(aside, tiles[1]);
    unstash(tiles[2], aside);
    for_each(tiles[2], [&](int row, int column, float value) { store_global(out + row * 48 + column, value); });
  }
};

TEST_F(KernelTest, StashedTilesComeBack) {
  const Buffer<float> aside(32 * 48);
  const Buffer<float> out(32 * 48);
  run_without_conflicts(Stashes{aside.data(), out.data()}, {.shared_bytes = 32 * 48 * 4});
  for (size_t i = 0; i < out.size(); ++i) ASSERT_EQ(out[i], i);
}

}  // namespace
}  // namespace tegula::tile
