// Products whose left factor is rows of 8- or 4-bit codes, which bulk copies bring to both blocks of a pair.
#include "tegula/math/cache_formats.h"
#include "tegula/tile/nvidia/codes.h"

#include "harness.h"

namespace tegula::tile {
namespace {

// With codes[64, 256]: along = codes x weights[16, 256]^T, and down = codes[:16]^T x weights[0] as [16, 16]^T.
template <class CodeType>
struct CodedProducts {
  using Code = CodeType;
  static constexpr int threads = warpgroup_size;
  static constexpr int register_cap = 168;
  static constexpr int columns = 256;
  static constexpr int row_bytes = columns * Code::width / 8;

  using Rows = PitchedTile<Code, 64, row_bytes + 16>;
  using Weights = SharedTile<f16, 16, columns>;
  using Square = SharedTile<f16, 16, 16>;
  using Bytes = SharedTile<e4m3, 16, columns>;
  using Sums = Accumulator<64, 16, warpgroup_warps>;
  static constexpr int shared_bytes = 2 * Weights::bytes + Bytes::bytes + 64 * columns + Rows::bytes + Barrier::bytes;

  const std::byte* codes;
  const f16* weights;
  float* along;  // For each block: [64, 16], from widened codes, and again from the FP8 tensor cores.
  float* down;   // [columns, 16]

  TEGULA_DEVICE void operator()() const {
    const Square plain{shared_memory()};
    const Weights permuted{plain.base + Weights::bytes};
    const Bytes bytes{permuted.base + Weights::bytes};
    const SharedTile<e4m3, 64, columns> swizzled{bytes.base + Bytes::bytes};
    const Rows rows{swizzled.base + 64 * columns};
    fetch(rows, Barrier{rows.base + Rows::bytes});

    using Along = RowCodes<Code, 64, columns, warpgroup_warps>;
    for (int start = 8 * thread_index(); start < 16 * columns; start += 8 * threads) {
      Along::for_each_place(start % columns, [&](int place, auto member) {
        for (int i = 0; i < Along::place_run; ++i)
          store_shared(permuted.at(start / columns, place + i), weights[start + member(i)]);
      });
      for (int i = start; i < start + 8; ++i)
        store_shared(bytes.at(i / columns, i % columns), from_float<e4m3>(to_float(weights[i])));
    }
    if constexpr (std::same_as<Code, e4m3>) fill_tile<threads>(swizzled, reinterpret_cast<const e4m3*>(codes));
    fill_tile<threads>(plain, weights);

    Along stored;
    Operand<f16, 64, columns, warpgroup_warps> widened;
    stored.load(rows, 0);
    stored.widen(widened, [](Row, int, uint32_t pair) { return pair; });
    multiply(widened, permuted, [&](Row row, int n) { return along + (block_index() * 128 + row) * 16 + n; });
    if constexpr (std::same_as<Code, e4m3>) {
      multiply(swizzled, bytes, [&](Row row, int n) { return along + (block_index() * 128 + 64 + row) * 16 + n; });
    }
    if (block_index() == 0) multiply_down(rows, plain);
    sync_cluster();
  }

  TEGULA_DEVICE void fetch(Rows rows, Barrier landed) const {
    if (thread_index() == 0) {
      landed.init(1);
      fence_shared_for_async();
      landed.arrive_and_expect(64 * row_bytes);
    }
    sync_cluster();
    const int row = 2 * thread_index() + cluster_rank();
    if (row < 64) bulk_multicast(rows.at(row, 0), codes + row * row_bytes, row_bytes, landed, 0b11);
    landed.wait(0);
  }

  TEGULA_DEVICE void multiply_down(Rows rows, Square plain) const {
    using Down = ColumnCodes<Code, warpgroup_warps>;
    Down stored;
    stored.load(rows, 0, Down::run_start() * Code::width / 8);
    TEGULA_UNROLL
    for (int number = 0; number < Down::targets; ++number) {
      typename Down::Target widened;
      stored.widen(widened, number, [](Column, uint32_t pair) { return pair; });
      multiply(widened, plain,
               [&](Row row, int n) { return down + (Down::run_start() + Down::index_of(number, row)) * 16 + n; });
    }
  }

  template <class Left, class Right, class Target>
  TEGULA_DEVICE static void multiply(Left& left, Right right, Target target) {
    Sums sums;
    start_product(sums, left, transposed(right), false);
    commit_products();
    wait_products(sums);
    for_each(sums, [&](Row row, Column column, float sum) { *target(row, column) = sum; });
  }
};

template <class Kernel>
class CodesTest : public KernelTest {};

using Codes = testing::Types<CodedProducts<e4m3>, CodedProducts<e5m2>, CodedProducts<i8>, CodedProducts<i4>>;
TYPED_TEST_SUITE(CodesTest, Codes);

TYPED_TEST(CodesTest, ProductsEqualPlainArithmetic) {
  using Kernel = TypeParam;
  using Code = typename Kernel::Code;
  constexpr int columns = Kernel::columns;
  const Buffer<std::byte> codes(64 * Kernel::row_bytes, random_bits(1));
  if constexpr (!CodeWord<Code>::integers) {
    std::ranges::generate(codes,
                          [next = small_integers<Code>(1)]() mutable { return std::bit_cast<std::byte>(next(0)); });
  }
  const Buffer<f16> weights(16 * columns, small_integers<f16>(2));
  const Buffer<float> along(2 * 128 * 16);
  const Buffer<float> down(columns * 16);
  run(Kernel{codes.data(), weights.data(), along.data(), down.data()},
      {.blocks = 2, .shared_bytes = Kernel::shared_bytes, .cluster = 2});

  const auto code = [&](int row, int column) { return cache::element<Code>(codes.data(), row * columns + column); };
  for (int i = 0; i < 2 * 128 * 16; ++i) {
    if (i / 16 % 128 >= 64 && !std::same_as<Code, e4m3>) continue;
    double sum = 0;
    for (int k = 0; k < columns; ++k) sum += code(i / 16 % 64, k) * to_float(weights[i % 16 * columns + k]);
    ASSERT_EQ(along[i], sum) << i;
  }
  for (int i = 0; i < columns * 16; ++i) {
    double sum = 0;
    for (int k = 0; k < 16; ++k) sum += code(k, i / 16) * to_float(weights[i % 16 * 16 + k]);
    ASSERT_EQ(down[i], sum) << i;
  }
}

}  // namespace
}  // namespace tegula::tile
