// A warpgroup's products, which prove the swizzles, descriptors and lane maps against plain arithmetic.
#include "harness.h"

namespace tegula::tile {
namespace {

enum class Path : uint8_t { shared, registers };

// out = a x b for 64 x K by K x N. A flipped factor is stored transposed. TMA loads a, and copy_async loads b.
template <class T, int N, int K, int Swizzle, bool FlipA, bool FlipB, Path How>
struct Product {
  using Element = T;
  using A = SharedTile<T, FlipA ? K : 64, FlipA ? 64 : K, Swizzle>;
  using B = SharedTile<T, FlipB ? N : K, FlipB ? K : N, Swizzle>;
  static constexpr int threads = warpgroup_size;
  static constexpr int n = N;
  static constexpr int k = K;
  static constexpr bool flip_a = FlipA;
  static constexpr bool flip_b = FlipB;

  TmaView<A, 2> a;
  const T* b;
  float* out;

  TEGULA_DEVICE void operator()() const {
    const A left{shared_memory()};
    const B right{left.base + A::bytes};
    const Barrier loaded{right.base + B::bytes};
    if (thread_index() == 0) {
      loaded.init(1);
      fence_shared_for_async();
      loaded.arrive_and_expect(A::bytes);
      tma_load(left, a, {0, 0}, loaded);
    }
    fill_tile<threads>(right, b);
    loaded.wait(0);

    Accumulator<64, N, warpgroup_warps> sums;
    Operand<T, 64, K, warpgroup_warps> held;
    load(held, flipped<FlipA>(left));
    if constexpr (How == Path::shared) start_product(sums, flipped<FlipA>(left), flipped<FlipB>(right), false);
    if constexpr (How == Path::registers) start_product(sums, held, flipped<FlipB>(right), false);
    commit_products();
    wait_products(sums);
    for_each(sums, [&](int row, int column, float value) { out[row * N + column] = value; });
  }
};

template <class Kernel>
class ProductTest : public KernelTest {};

using Products = testing::Types<
    Product<bf16, 128, 128, 128, false, true, Path::shared>, Product<bf16, 128, 128, 128, true, false, Path::shared>,
    Product<bf16, 256, 64, 128, false, false, Path::registers>, Product<f16, 24, 128, 128, true, true, Path::registers>,
    Product<f16, 64, 64, 64, false, true, Path::shared>, Product<f16, 96, 64, 64, true, false, Path::shared>,
    Product<bf16, 8, 64, 32, false, true, Path::shared>, Product<bf16, 48, 64, 32, true, false, Path::shared>,
    Product<bf16, 16, 64, 16, false, true, Path::shared>, Product<bf16, 24, 64, 16, true, false, Path::shared>>;
TYPED_TEST_SUITE(ProductTest, Products);

TYPED_TEST(ProductTest, EqualsPlainArithmetic) {
  using Kernel = TypeParam;
  using T = typename Kernel::Element;
  using A = typename Kernel::A;
  constexpr int n = Kernel::n;
  constexpr int k = Kernel::k;
  const Buffer<T> a(64 * k, small_integers<T>(1));
  const Buffer<T> b(n * k, small_integers<T>(2));
  const Buffer<float> out(64 * n);

  run(Kernel{{{a.data(), {A::rows, A::columns}, {A::columns, 1}}, 0}, b.data(), out.data()},
      {.shared_bytes = A::bytes + Kernel::B::bytes + Barrier::bytes});
  for (int row = 0; row < 64; ++row) {
    for (int column = 0; column < n; ++column) {
      double sum = 0;
      for (int i = 0; i < k; ++i) {
        sum += to_float(a[Kernel::flip_a ? i * 64 + row : row * k + i]) *
               to_float(b[Kernel::flip_b ? column * k + i : i * n + column]);
      }
      ASSERT_EQ(out[row * n + column], sum) << row << ", " << column;
    }
  }
}

// Two groups are in flight at once, on two strips each, in warpgroups that have traded registers.
struct Overlap {
  using A = SharedTile<bf16, 128, 64>;
  using B = SharedTile<bf16, 32, 64>;
  static constexpr int threads = 3 * warpgroup_size;

  const bf16* a;
  const bf16* b;
  float* out;  // [2 warpgroups][128][32]

  TEGULA_DEVICE void operator()() const {
    const A left{shared_memory()};
    const B right{left.base + A::bytes};
    fill_tile<threads>(left, a);
    fill_tile<threads>(right, b);
    const int group = warp_index() / warpgroup_warps;
    if (group == 2) {
      shrink_registers<40>();
    } else {
      grow_registers<232>();
      Accumulator<128, 32, warpgroup_warps> once;
      Accumulator<128, 32, warpgroup_warps> twice;
      start_product(once, left, transposed(right), false);
      start_product(twice, left, transposed(right), false);
      commit_products();
      start_product(twice, left, transposed(right));
      commit_products();
      wait_products<1>(once);
      for_each(once, [&](Row, Column, float& value) { value *= static_cast<float>(group + 1); });
      wait_products(twice);
      for_each(twice, [&](Row row, Column column, float value) {
        store_global(out + (group * 128 + row) * 32 + column, value + once(row, column));
      });
    }
  }
};

TEST_F(KernelTest, ProductGroupsFinishInOrder) {
  const Buffer<bf16> a(128 * 64, small_integers<bf16>(1));
  const Buffer<bf16> b(32 * 64, small_integers<bf16>(2));
  const Buffer<float> out(2 * 128 * 32);
  run(Overlap{a.data(), b.data(), out.data()}, {.shared_bytes = Overlap::A::bytes + Overlap::B::bytes});
  for (int i = 0; i < 2 * 128 * 32; ++i) {
    double sum = 0;
    for (int k = 0; k < 64; ++k) sum += to_float(a[i / 32 % 128 * 64 + k]) * to_float(b[i % 32 * 64 + k]);
    ASSERT_EQ(out[i], (i < 128 * 32 ? 3 : 4) * sum) << i;
  }
}

}  // namespace
}  // namespace tegula::tile
