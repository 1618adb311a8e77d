// How values share a scale: value = code * scale. Every step gives the same bits on every device.
#pragma once

#include <cmath>

#include "tegula/math/formats.h"

namespace tegula {

/// The bits of a float's magnitude. They are ordered like the magnitudes, with NaN above infinity.
TEGULA_HOST_DEVICE int32_t magnitude_bits(float value) { return std::bit_cast<int32_t>(value) & 0x7fffffff; }

/// The larger of the magnitude with the bits `largest` and that of `value`, again as bits.
TEGULA_HOST_DEVICE int32_t larger_magnitude(int32_t largest, float value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(__int_as_float(largest)), "f"(fabsf(value)));
  return __float_as_int(result);
#else
  return magnitude_bits(value) > largest ? magnitude_bits(value) : largest;
#endif
}

/// The scale that takes a block's largest magnitude to `code_max`, once it is multiplied by `tensor_scale`. It is at
/// least 2^-126. It is NaN if the block holds a NaN or an infinity.
TEGULA_HOST_DEVICE float wanted_scale(int32_t largest_bits, float code_max, float tensor_scale = 1) {
  float wanted = std::bit_cast<float>(largest_bits) / code_max;
  if (tensor_scale != 1 && wanted != 0) wanted /= tensor_scale;  // A tensor of zeros may well have a scale of 0.
  return magnitude_bits(wanted) >= 0x7f800000 ? plain_nan : wanted < 0x1p-126F ? 0x1p-126F : wanted;
}

/// A wanted scale as an e8m0, rounded up, or as an e4m3, rounded to the nearest that is not 0.
template <class Scale>
TEGULA_HOST_DEVICE Scale round_scale(float wanted) {
  constexpr float least = std::same_as<Scale, e4m3> ? 0x1p-9F : 0;
  return from_float<Scale>(wanted < least ? least : wanted);
}

/// Divides many values by one scale. A product with the reciprocal, corrected by its remainder, rounds as the division
/// does unless the remainder underflows; the product alone would break ties between two codes differently.
class Unscale {
 public:
  TEGULA_HOST_DEVICE explicit Unscale(float scale) : scale_(scale), reciprocal_(1 / scale) {
    // So that 0 stays 0, however small the scale.
    if (reciprocal_ > 0x1p127F) reciprocal_ = 0x1p127F;
  }

  TEGULA_HOST_DEVICE float operator()(float value) const {
    const float guess = value * reciprocal_;
    // In this order of signs, -0 stays -0. Infinity must not be corrected.
    return fabsf(guess) <= 0x1p127F ? fmaf(fmaf(guess, scale_, -value), -reciprocal_, guess) : guess;
  }

 private:
  float scale_;
  float reciprocal_;
};

}  // namespace tegula
