// How Mamba's dt becomes a step size, and a step size a decay.
#pragma once

#include "tegula/math/exponential.h"

namespace tegula {

struct StepRule {
  bool use_softplus;
  float low;
  float high;

  /// The step size for dt plus its bias. NaN stays NaN.
  TEGULA_HOST_DEVICE float operator()(float biased_dt) const {
    // Everything is worked out before it is chosen from, so that a GPU needs no branch.
    const StepRule rule = *this;
    const float soft = softplus(biased_dt);
    const float step = rule.use_softplus ? soft : biased_dt;
    const float capped = step > rule.high ? rule.high : step;
    return capped < rule.low ? rule.low : capped;
  }
};

/// log2 of one token's decay. It stops where the decay is zero anyway: chunked kernels subtract running sums of these,
/// and a huge term would cancel the small ones after it.
TEGULA_HOST_DEVICE float log2_decay(float step, float a) {
  constexpr float lowest = -128;
  const float exponent = step * a * log2_e;
  return exponent < lowest ? lowest : exponent;
}

}  // namespace tegula
