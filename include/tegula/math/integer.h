// Integer rounding, for sizes that are not negative.
#pragma once

#include "tegula/math/qualifiers.h"

namespace tegula {

template <class A, class B>
TEGULA_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
TEGULA_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace tegula
