// The scan rounds three intermediates to the inputs' type: the mask, the weighted x and the state. bfloat16 has
// float32's range, but in float16 they could overflow or vanish while inputs and outputs are both fine. So there each
// is divided by a power of two first, and the product is multiplied by it again.
#pragma once

#include <algorithm>

#include "tegula/math/half.h"

namespace tegula::ssd {

template <class T>
constexpr bool needs_scaling = std::same_as<T, f16>;

/// A power of two that brings `magnitude` into [2^(Bits - 1), 2^Bits). It is kept within 2^-40 and 2^40, so that
/// float32 has room for the product of two of them.
template <int Bits>
TEGULA_DEVICE float scale_for(float magnitude) {
  const int exponent = (std::bit_cast<int>(magnitude) >> 23) + 1 - Bits;
  return std::bit_cast<float>(std::clamp(exponent, 127 - 40, 127 + 40) << 23);
}

TEGULA_DEVICE float inverse_of_scale(float scale) {
  return std::bit_cast<float>((254 << 23) - std::bit_cast<int>(scale));
}

}  // namespace tegula::ssd
