// What the fronts of the layout operations share.
#pragma once

#include "layout/problem.h"
#include "runtime/check.h"

namespace tegula::layout {

using Sizes = std::array<int64_t, Tensor::max_rank>;

// Only for dtypes that the checks let through.
inline Format format_of(DType dtype) {
  constexpr std::pair<DType, Format> formats[] = {
      {DType::f32, Format::f32},           {DType::f16, Format::f16},   {DType::bf16, Format::bf16},
      {DType::e4m3, Format::e4m3},         {DType::e5m2, Format::e5m2}, {DType::e4m3fnuz, Format::e4m3fnuz},
      {DType::e5m2fnuz, Format::e5m2fnuz}, {DType::i8, Format::i8},     {DType::e8m0, Format::e8m0},
  };
  return std::ranges::find(formats, dtype, &std::pair<DType, Format>::first)->second;
}

inline int64_t stride_bytes(const Tensor& tensor, int axis) { return tensor.strides[axis] * size_of(tensor.dtype); }

inline Memory memory_of(const Tensor& tensor) {
  auto* origin = static_cast<std::byte*>(tensor.data);
  Memory memory{origin, origin, origin + size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * stride_bytes(tensor, axis);
    (reach < 0 ? memory.begin : memory.end) += reach;
  }
  return memory;
}

/// Starts the checks of an argument, which must be aligned to its own elements.
inline Argument check_aligned(const Checker& check, std::string_view name, const Tensor& tensor) {
  Argument argument = check(name, tensor);
  if (address_of(tensor.data) % size_of(tensor.dtype) != 0) {
    argument.refuse("must be aligned to its ", size_of(tensor.dtype), "-byte elements, found address ", tensor.data);
  }
  return argument;
}

inline void check_shape(const Argument& argument, const Tensor& tensor, const Sizes& sizes, int rank,
                        std::string_view reason) {
  const List expected{std::span(sizes).first(rank)};
  if (!std::ranges::equal(expected.values, shape_of(tensor).values)) {
    argument.refuse("must have shape ", expected, " ", reason, ", found ", shape_of(tensor));
  }
}

inline Tensor with_axes_exchanged(Tensor tensor, int64_t first, int64_t second) {
  std::swap(tensor.shape[first], tensor.shape[second]);
  std::swap(tensor.strides[first], tensor.strides[second]);
  return tensor;
}

}  // namespace tegula::layout
