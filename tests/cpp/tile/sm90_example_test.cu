// The guide's example, against float64.
#include "fp8_matmul.h"
#include "harness.h"

namespace tegula::tile {
namespace {

void check_example(int tokens, int outputs, int depth) {
  std::mt19937 random(depth);
  std::normal_distribution<float> normal;
  const int turns = ceil_div(depth, 128);
  const Buffer<bf16> x(tokens * depth, [&](int) { return from_float<bf16>(normal(random)); });
  const Buffer<e4m3> weight(outputs * depth, [&](int) { return from_float<e4m3>(100 * normal(random)); });
  const Buffer<float> scales(ceil_div(outputs, 128) * turns, [&](int) { return std::exp(normal(random)) / 100; });
  const Buffer<bf16> out(tokens * outputs);
  harness::expect_no_conflicts([&] {
    example::fp8_matmul(out.data(), x.data(), weight.data(), scales.data(), tokens, outputs, depth);
    harness::finish();
  });

  for (int i = 0; i < tokens * outputs; ++i) {
    const int token = i / outputs;
    const int output = i % outputs;
    double sum = 0;
    double magnitude = 0;
    for (int k = 0; k < depth; ++k) {
      const double term = double{to_float(x[token * depth + k])} * to_float(weight[output * depth + k]) *
                          scales[output / 128 * turns + k / 128];
      sum += term;
      magnitude += std::abs(term);
    }
    // One rounding to bfloat16, after sums in float32.
    ASSERT_NEAR(to_float(out[i]), sum, std::abs(sum) / 256 + magnitude * 1e-6) << token << ", " << output;
  }
}

class ExampleTest : public KernelTest {};

TEST_F(ExampleTest, WholeTiles) { check_example(128, 256, 640); }
TEST_F(ExampleTest, RaggedEdges) { check_example(67, 201, 400); }
TEST_F(ExampleTest, OneElement) { check_example(1, 1, 16); }

TEST_F(ExampleTest, RefusesUnalignedRows) {
  EXPECT_THROW(example::fp8_matmul(nullptr, nullptr, nullptr, nullptr, 1, 1, 24), InvalidArgument);
}

}  // namespace
}  // namespace tegula::tile
