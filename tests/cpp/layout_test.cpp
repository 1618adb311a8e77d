#include "tegula/layout.h"

#include <array>
#include <vector>

#include <gtest/gtest.h>

#include "tegula/error.h"
#include "tegula/math/divider.h"
#include "tegula/math/formats.h"

namespace tegula {
namespace {

TEST(Permute, ConvertsIntoAStridedOutput) {
  std::array<float, 6> x{1, 2, 3, 4, 5, 300};
  std::array<int8_t, 9> out{};
  permute(Tensor(x.data(), DType::f32, {}, {2, 3}), {1, 0}, Tensor(out.data(), DType::i8, {}, {3, 2}, {3, 1}));
  EXPECT_EQ(out, (std::array<int8_t, 9>{1, 4, 0, 2, 5, 0, 3, 127, 0}));
}

TEST(Permute, FollowsNegativeStrides) {
  std::array<int16_t, 6> x{1, 2, 3, 4, 5, 6};
  std::array<int16_t, 6> out{};
  transpose(Tensor(&x[2], DType::i16, {}, {2, 3}, {3, -1}), 0, 1, Tensor(&out[1], DType::i16, {}, {3, 2}, {2, -1}));
  EXPECT_EQ(out, (std::array<int16_t, 6>{6, 3, 5, 2, 4, 1}));
}

TEST(Permute, RefusesBadArguments) {
  std::array<float, 9> memory{};
  const Tensor x(memory.data(), DType::f32, {}, {2, 2});
  EXPECT_THROW(permute(x, {0, 0}, Tensor(&memory[4], DType::f32, {}, {2, 2})), InvalidArgument);
  EXPECT_THROW(permute(x, {1, 0}, Tensor(&memory[3], DType::f32, {}, {2, 2})), InvalidArgument);
  EXPECT_THROW(convert(x, Tensor(reinterpret_cast<char*>(&memory[4]) + 1, DType::f32, {}, {2, 2})), InvalidArgument);
}

TEST(Quantize, PacksAndRestores) {
  std::array<float, 8> x{1, -2, 3, 6, 0, 12, -4, 8};
  std::array<uint8_t, 4> codes{};
  std::array<uint8_t, 2> scales{};
  const Tensor values(x.data(), DType::f32, {}, {2, 4});
  const Quantized quantized{.codes = Tensor(codes.data(), DType::u8, {}, {2, 2}),
                            .scales = Tensor(scales.data(), DType::e8m0, {}, {2, 1}),
                            .block = ScaleBlock{.columns = ScaleBlock::whole},
                            .packing = Packing::e2m1};
  std::vector<std::byte> workspace(quantize_workspace(values, quantized));
  quantize(values, quantized, {}, {.workspace = workspace});
  EXPECT_EQ(codes, (std::array<uint8_t, 4>{0xc2, 0x75, 0x70, 0x6c}));
  EXPECT_EQ(scales, (std::array<uint8_t, 2>{127, 128}));

  std::array<float, 8> restored{};
  dequantize(quantized, Tensor(restored.data(), DType::f32, {}, {4, 2}), /*transpose=*/true);
  EXPECT_EQ(restored, (std::array<float, 8>{1, 0, -2, 12, 3, -4, 6, 8}));
}

TEST(Formats, KnowTheirRange) {
  EXPECT_EQ(e4m3::max, 448);
  EXPECT_EQ(e5m2::max, 57344);
  EXPECT_EQ(e4m3fnuz::max, 240);
  EXPECT_EQ(e2m1::max, 6);
  EXPECT_EQ(to_float(from_float<e8m0>(4.0F)), 4);
  EXPECT_EQ(to_float(from_float<e8m0>(4.001F)), 8);
  EXPECT_EQ(to_float(e8m0{0}), 0x1p-127F);
}

TEST(Divider, IsExactAtTheEndsOfItsRange) {
  constexpr int most = Divider::most;
  for (const int divisor : {1, 2, 3, 7, 641, 65535, 65536, 65537, most / 2, most / 2 + 2, most}) {
    for (const int dividend : {0, divisor - 1, divisor, most / divisor * divisor - 1, most / divisor * divisor, most}) {
      EXPECT_EQ(Divider(divisor).quotient(dividend), dividend / divisor) << dividend << " / " << divisor;
    }
  }
}

}  // namespace
}  // namespace tegula
