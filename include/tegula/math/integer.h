// Integer rounding, for sizes that are not negative.
#pragma once

#include <cstdint>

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

/// nvcc 13.0 miscompiles <bit>'s functions for these in device code.
TEGULA_HOST_DEVICE int count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

/// The number of the lowest bit that is set.
TEGULA_HOST_DEVICE int lowest_bit(uint64_t bits) { return count_bits(~bits & (bits - 1)); }

}  // namespace tegula
