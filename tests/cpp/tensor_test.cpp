#include "tegula/tensor.h"

#include <gtest/gtest.h>

#include "tegula/error.h"

namespace tegula {
namespace {

TEST(Tensor, IsDenseWithoutStrides) {
  const Tensor tensor(nullptr, DType::bf16, {}, {2, 3, 4});
  EXPECT_EQ(tensor.strides[0], 12);
  EXPECT_EQ(tensor.strides[2], 1);
  EXPECT_EQ(tensor.elements(), 24);
  EXPECT_TRUE(tensor.is_contiguous());
}

TEST(Tensor, IgnoresTheStrideOfAnAxisOfOne) {
  EXPECT_TRUE(Tensor(nullptr, DType::f32, {}, {1, 4}, {99, 1}).is_contiguous());
  EXPECT_FALSE(Tensor(nullptr, DType::f32, {}, {2, 4}, {99, 1}).is_contiguous());
}

TEST(Tensor, RefusesImpossibleShapes) {
  EXPECT_THROW(Tensor(nullptr, DType::f32, {}, {2, -1}), InvalidArgument);
  EXPECT_THROW(Tensor(nullptr, DType::f32, {}, {2, 3}, {1}), InvalidArgument);
}

}  // namespace
}  // namespace tegula
