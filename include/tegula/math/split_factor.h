// Multiplies pairs of 16-bit values by float32 factors without unpacking them.
#pragma once

#include "tegula/math/half.h"

namespace tegula {

/// Two factors, each as the sum of a rounded part and the rounded rest, packed like the values that they multiply.
template <Half T>
struct SplitFactor {
  uint32_t high;
  uint32_t low;

  TEGULA_HOST_DEVICE static SplitFactor of(float first, float second) {
    const uint32_t high = pack<T>(first, second);
    const FloatPair rounded = unpack<T>(high);
    return {high, pack<T>(first - rounded.first, second - rounded.second)};
  }

  /// As good as a product in float32 that is then rounded, since the small term's own rounding is lost in that.
  [[nodiscard]] TEGULA_HOST_DEVICE uint32_t times(uint32_t values) const {
    return multiply_add(values, high, multiply_add(values, low, negative_zeros));
  }

  /// What the rounding of `times(values)`, which gave `product`, left out.
  [[nodiscard]] TEGULA_HOST_DEVICE uint32_t rest(uint32_t values, uint32_t product) const {
    return multiply_add(values, low, multiply_add(values, high, product ^ negative_zeros));
  }

 private:
  static constexpr uint32_t negative_zeros = 0x80008000;

  TEGULA_HOST_DEVICE static uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
    using Pair = std::conditional_t<std::same_as<T, bf16>, __nv_bfloat162, __half2>;
    const auto pair = [](const uint32_t& word) { return reinterpret_cast<const Pair&>(word); };
    const Pair sum = __hfma2(pair(a), pair(b), pair(c));
    return reinterpret_cast<const uint32_t&>(sum);
#else
    return pack<T>(unpack<T>(a).first * unpack<T>(b).first + unpack<T>(c).first,
                   unpack<T>(a).second * unpack<T>(b).second + unpack<T>(c).second);
#endif
  }
};

}  // namespace tegula
