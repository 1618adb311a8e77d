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
#ifdef __CUDA_ARCH__
    using Pair = std::conditional_t<std::same_as<T, bf16>, __nv_bfloat162, __half2>;
    const auto pair = [](const uint32_t& word) { return reinterpret_cast<const Pair&>(word); };
    const Pair product = __hfma2(pair(values), pair(high), __hmul2(pair(values), pair(low)));
    return reinterpret_cast<const uint32_t&>(product);
#else
    const FloatPair x = unpack<T>(values);
    const FloatPair small = unpack<T>(pack<T>(x.first * unpack<T>(low).first, x.second * unpack<T>(low).second));
    return pack<T>(x.first * unpack<T>(high).first + small.first, x.second * unpack<T>(high).second + small.second);
#endif
  }
};

}  // namespace tegula
