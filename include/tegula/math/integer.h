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

/// These take values. The standard ones take references, which nvcc can leave as loads when they lead to a kernel's
/// parameters.
template <class T>
TEGULA_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TEGULA_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TEGULA_HOST_DEVICE constexpr T within(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

}  // namespace tegula
