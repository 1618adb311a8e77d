#include "tegula/mla.h"

#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include "tegula/error.h"
#include "tegula/math/half.h"

namespace tegula {
namespace {

std::vector<bf16> halves(std::initializer_list<float> values) {
  std::vector<bf16> rounded;
  for (const float value : values) rounded.push_back(from_float<bf16>(value));
  return rounded;
}

// One query over two pages of one token, whose scores are 0 and log(3).
struct MlaTest : testing::Test {
  std::vector<bf16> q = halves({0, 0, 1});
  std::vector<bf16> cache = halves({8, 0, 1, 0, 4, 0});
  std::vector<int32_t> table = {1, 0};
  int32_t length = 2;
  std::vector<bf16> out = halves({-1, -1});
  float lse = 0;

  void run() {
    const MlaDecode decode{.q = {q.data(), DType::bf16, {}, {1, 1, 1, 3}},
                           .cache = {cache.data(), DType::bf16, {}, {2, 1, 1, 3}},
                           .lengths = {&length, DType::i32, {}, {1}},
                           .out = {out.data(), DType::bf16, {}, {1, 1, 1, 2}},
                           .lse = Tensor(&lse, DType::f32, {}, {1, 1, 1}),
                           .page_table = Tensor(table.data(), DType::i32, {}, {1, 2}),
                           .scale = std::log(3.0F)};
    std::vector<std::byte> workspace(mla_decode_workspace(decode));
    mla_decode(decode, {.workspace = workspace});
  }
};

TEST_F(MlaTest, WeighsValuesByTheSoftmax) {
  run();
  EXPECT_NEAR(to_float(out[0]), 6, 0.04);
  EXPECT_NEAR(to_float(out[1]), 1, 0.01);
  EXPECT_NEAR(lse, std::log(4.0), 1e-5);
}

TEST_F(MlaTest, RefusesAPageOutsideThePoolBeforeWriting) {
  table[1] = 2;
  EXPECT_THROW(run(), InvalidArgument);
  EXPECT_EQ(to_float(out[0]), -1);
}

TEST(MergeAttention, WeighsPartsByTheirSums) {
  std::vector<float> outs = {8, 4, 0};
  std::vector<float> lses = {0, std::log(3.0F), 0};
  const auto part = [&](int index) {
    return PartialAttention{{&outs[index], DType::f32, {}, {1, 1, 1}}, {&lses[index], DType::f32, {}, {1, 1}}};
  };
  merge_attention(std::vector{part(0), part(1)}, part(2));
  EXPECT_NEAR(outs[2], 5, 1e-5);
  EXPECT_NEAR(lses[2], std::log(4.0), 1e-5);
}

}  // namespace
}  // namespace tegula
