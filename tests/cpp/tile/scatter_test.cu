// Sums that leave each total with few lanes.
#include "tegula/tile/scatter.h"

#include "harness.h"

namespace tegula::tile {
namespace {

struct ScatteredSums {
  static constexpr int threads = warp_size;

  const float* source;  // [16][16]
  float* out;           // The rows' sums, then the columns'.

  TEGULA_DEVICE void operator()() const {
    PerRow<16> rows = {};
    PerColumn<16> columns = {};
    Accumulator<16, 16>::for_each([&](Row row, Column column) {
      rows[row] += source[row * 16 + column];
      columns[column] += source[row * 16 + column];
    });
    const Scattered row = scatter(rows, Sum{});
    const Scattered column = scatter(columns, Sum{});
    if (row.is_first_copy) out[row.index] = row.value;
    if (column.is_first_copy) out[16 + column.index] = column.value;
  }
};

TEST_F(KernelTest, ScatteredSumsReachEachRowAndColumn) {
  const Buffer<float> source(256, small_integers<float>(1));
  const Buffer<float> out(32);
  run(ScatteredSums{source.data(), out.data()}, {});
  std::vector<float> expected(32);
  for (int i = 0; i < 256; ++i) {
    expected[i / 16] += source[i];
    expected[16 + i % 16] += source[i];
  }
  EXPECT_EQ(std::vector(out.begin(), out.end()), expected);
}

}  // namespace
}  // namespace tegula::tile
