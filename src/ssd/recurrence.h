// One step of state = decay * state + added, for a float or a vector of them.
#pragma once

#include "tegula/math/exponential.h"

namespace tegula::ssd {

/// A decay near 1 is applied as its distance from 1. Rounded as it stands, it would be wrong in the same direction time
/// after time.
template <class T>
struct Decay {
  T whole;  ///< 1 or 0.
  T rest;

  [[nodiscard]] TEGULA_HOST_DEVICE T apply(T state, T added) const { return whole * state + (rest * state + added); }
};

/// `power` is 2^exponent.
template <class T>
TEGULA_HOST_DEVICE Decay<T> decay_of(T exponent, T power) {
  const T x = exponent * ln_2;
  const T distance = x + x * x * (1.0F / 2 + x * (1.0F / 6 + x * (1.0F / 24)));
  const auto is_near = x * x < 1.0F / 1024;
  return {is_near ? T{} + 1.0F : T{}, is_near ? distance : power};
}

TEGULA_HOST_DEVICE Decay<float> decay_of(float exponent) { return decay_of(exponent, power_of_two(exponent)); }

}  // namespace tegula::ssd
