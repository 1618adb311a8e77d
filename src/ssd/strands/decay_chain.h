// Decays as single factors, for a state that takes them one after another.
#pragma once

#include "ssd/recurrence.h"

namespace tegula::ssd::by_strands {

/// Each factor makes up for the rounding of those before it.
class DecayChain {
 public:
  TEGULA_DEVICE float next(float exponent) {
    const Decay<float> decay = decay_of(exponent);
    const float rest = decay.rest + decay.whole * lost_;
    const float factor = decay.whole + rest;
    lost_ = rest - (factor - decay.whole);
    return factor;
  }

 private:
  float lost_ = 0;
};

}  // namespace tegula::ssd::by_strands
