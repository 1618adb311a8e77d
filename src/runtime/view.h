// Tensors as kernels receive them: an address and strides, small enough to pass to a GPU by value.
#pragma once

#include <optional>

#include "tegula/math/half.h"
#include "tegula/tensor.h"

namespace tegula {

/// An optional tensor that was not given has no data, and converts to false.
template <int Rank>
struct View {
  void* data = nullptr;
  int64_t strides[Rank] = {};
  DType dtype = DType::f32;

  View() = default;

  explicit View(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {
    for (int axis = 0; axis < Rank && axis < tensor.rank; ++axis) strides[axis] = tensor.strides[axis];
  }

  explicit View(const std::optional<Tensor>& tensor) : View(tensor ? View(*tensor) : View()) {}

  TEGULA_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  /// Indices that are left off the end count as 0.
  template <class... Index>
  [[nodiscard]] TEGULA_HOST_DEVICE int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= Rank, "more indices than axes");
    int64_t sum = 0;
    [[maybe_unused]] int axis = 0;
    ((sum += index * strides[axis++]), ...);
    return sum;
  }

  template <class T, class... Index>
  [[nodiscard]] TEGULA_HOST_DEVICE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  /// Reads an element of a float32, float16 or bfloat16 tensor whose type is known only at run time.
  template <class... Index>
  [[nodiscard]] TEGULA_HOST_DEVICE float load(Index... index) const {
    return widen(load_bits(index...));
  }

  /// The two halves of `load`. A GPU thread waits only at the second, so it can have several loads in flight.
  template <class... Index>
  [[nodiscard]] TEGULA_HOST_DEVICE uint32_t load_bits(Index... index) const {
    return dtype == DType::f32 ? std::bit_cast<uint32_t>(*at<float>(index...)) : at<bf16>(index...)->bits;
  }
  [[nodiscard]] TEGULA_HOST_DEVICE float widen(uint32_t bits) const {
    if (dtype == DType::f16) return unpack<f16>(bits).first;
    return std::bit_cast<float>(bits << (dtype == DType::bf16 ? 16 : 0));
  }

  template <class... Index>
  TEGULA_HOST_DEVICE void store(float value, Index... index) const {
    if (dtype == DType::f32) {
      *at<float>(index...) = value;
    } else {
      at<bf16>(index...)->bits = dtype == DType::bf16 ? from_float<bf16>(value).bits : from_float<f16>(value).bits;
    }
  }

  /// Reads an element of an int32 or int64 tensor.
  template <class... Index>
  [[nodiscard]] TEGULA_HOST_DEVICE int64_t load_integer(Index... index) const {
    return dtype == DType::i32 ? *at<int32_t>(index...) : *at<int64_t>(index...);
  }
};

/// Calls `body.operator()<T>()` with the type of a float16 or bfloat16 tensor's elements.
template <class Body>
decltype(auto) with_half_type(DType dtype, Body&& body) {
  return dtype == DType::f16 ? body.template operator()<f16>() : body.template operator()<bf16>();
}

/// The same, for float32 too.
template <class Body>
decltype(auto) with_float_type(DType dtype, Body&& body) {
  return dtype == DType::f32 ? body.template operator()<float>() : with_half_type(dtype, body);
}

}  // namespace tegula
