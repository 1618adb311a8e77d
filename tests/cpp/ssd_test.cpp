#include "tegula/ssd.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include "tegula/error.h"

namespace tegula {
namespace {

// One head with one channel and one state value, which halves at each token.
class Ssd : public testing::Test {
 protected:
  static Tensor floats(float* data, std::initializer_list<int64_t> shape) { return {data, DType::f32, {}, shape}; }

  SsdScan scan() {
    return {.x = floats(x.data(), {1, 4, 1, 1}),
            .dt = floats(ones.data(), {1, 4, 1}),
            .A = floats(&rate, {1}),
            .B = floats(ones.data(), {1, 4, 1, 1}),
            .C = floats(ones.data(), {1, 4, 1, 1}),
            .out = floats(out.data(), {1, 4, 1, 1})};
  }

  static void run(const SsdScan& scan) {
    std::vector<std::byte> workspace(ssd_scan_workspace(scan));
    ssd_scan(scan, {.workspace = workspace});
  }

  template <size_t Size>
  static void expect_near(const std::array<float, Size>& found, const std::array<float, Size>& expected) {
    for (size_t i = 0; i < Size; ++i) EXPECT_NEAR(found[i], expected[i], 1e-5) << "at " << i;
  }

  std::array<float, 4> x = {8, 2, 1, 6};
  std::array<float, 4> ones = {1, 1, 1, 1};
  std::array<float, 4> out = {-1, -1, -1, -1};
  std::array<float, 3> pool = {4, 100, 20};
  float rate = std::log(0.5F);
};

TEST_F(Ssd, ScansARow) {
  run(scan());
  expect_near(out, {8, 6, 4, 8});
}

TEST_F(Ssd, ScansPackedSequencesInAPool) {
  std::array<int32_t, 3> starts = {0, 3, 4};
  std::array<int32_t, 2> slots = {2, 0};
  SsdScan packed = scan();
  packed.cu_seqlens = Tensor(starts.data(), DType::i32, {}, {3});
  packed.initial = packed.final =
      StatePool{floats(pool.data(), {3, 1, 1, 1}), Tensor(slots.data(), DType::i32, {}, {2})};
  run(packed);
  expect_near(out, {18, 11, 6.5, 8});
  expect_near(pool, {8, 100, 6.5});
}

TEST_F(Ssd, StepsThroughTokensAndKeepsEachState) {
  int64_t slot = 0;
  std::array<int64_t, 4> write_slots = {-1, 2, -1, 1};
  const SsdScan inputs = scan();
  ssd_step({.state = floats(pool.data(), {3, 1, 1, 1}),
            .x = inputs.x,
            .dt = inputs.dt,
            .A = inputs.A,
            .B = inputs.B,
            .C = inputs.C,
            .out = inputs.out,
            .slots = Tensor(&slot, DType::i64, {}, {1}),
            .write_slots = Tensor(write_slots.data(), DType::i64, {}, {1, 4})});
  expect_near(out, {10, 7, 4.5, 8.25});
  expect_near(pool, {4, 8.25, 7});
}

TEST_F(Ssd, RefusesBeforeItWrites) {
  EXPECT_THROW(ssd_scan(scan()), InvalidArgument) << "the workspace is missing";
  SsdScan bad = scan();
  bad.dt = floats(ones.data(), {1, 3, 1});
  EXPECT_THROW(run(bad), InvalidArgument);
  EXPECT_EQ(std::ranges::count(out, -1), 4);
}

}  // namespace
}  // namespace tegula
