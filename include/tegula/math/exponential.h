// Exponentials and what is built from them, for scalars on any device.
#pragma once

#include <cmath>
#include <numbers>

#include "tegula/math/qualifiers.h"

namespace tegula {

constexpr float log2_e = std::numbers::log2e_v<float>;
constexpr float ln_2 = std::numbers::ln2_v<float>;

/// 2^x within 2 ulp. On a GPU it is one instruction, and results below 2^-126 are 0.
TEGULA_HOST_DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#elif defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_exp2f(x);
#else
  return exp2f(x);
#endif
}

/// a / b within 2 ulp, for |b| below 2^126; above that it may give 0.
TEGULA_HOST_DEVICE float quick_divide(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#elif defined(__HIP_DEVICE_COMPILE__)
  return a * __builtin_amdgcn_rcpf(b);
#else
  return a / b;
#endif
}

TEGULA_HOST_DEVICE float sigmoid(float x) { return quick_divide(1.0F, 1.0F + power_of_two(-x * log2_e)); }

TEGULA_HOST_DEVICE float silu(float x) { return x * sigmoid(x); }

/// log(1 + e^x), with its relative precision far below zero too, and no branch.
TEGULA_HOST_DEVICE float softplus(float x) {
  // log(1 + e) = 2 atanh(s), where s = e / (2 + e) is at most 1/3, so seven terms of the series are enough.
  const float e = power_of_two(-fabsf(x) * log2_e);
  const float s = quick_divide(e, 2 + e);
  float series = 0;
  TEGULA_UNROLL
  for (int power = 13; power > 0; power -= 2) series = series * (s * s) + 2.0F / static_cast<float>(power);
  return (x > 0 ? x : 0.0F) + s * series;
}

}  // namespace tegula
