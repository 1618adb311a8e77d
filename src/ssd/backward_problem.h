// What a kernel of the scan's backward pass receives.
#pragma once

#include "ssd/problem.h"

namespace tegula::ssd {

/// A state that keeps more than this share over 128 tokens remembers many of them, and its head's dA outweighs the
/// others'. The rounding of each weighted token would then count again in every later chunk, where all other roundings
/// average out. So bfloat16 kernels add what that rounding left out.
constexpr float slow_decay = 0.75F;

/// The forward call's inputs, with gradients in the place of its outputs: `out` is the output's gradient, and `final`
/// holds the final states', so `Runs` says where one comes in. Both are read. There are no saves.
///
/// Every gradient has the shape and type of its tensor, and any strides. All elements must be written, with the same
/// bits from run to run. `dz`, `dD` and `ddt_bias` are there exactly if their tensors are.
struct BackwardProblem : Problem {
  View<4> dx;
  View<4> dz;
  View<4> dB;
  View<4> dC;
  View<3> ddt;
  View<1> dA;
  View<2> dD;
  bool D_by_channel;  ///< Otherwise `dD` has one value a head, and its second stride is 0.
  View<1> ddt_bias;
  View<4> dinitial;  ///< Optional. A run that opens has its entry at `initial_slot`, unless that is `no_slot`.

  /// The derivative of `step_rule`. It is 0 where the rule clamps.
  [[nodiscard]] TEGULA_HOST_DEVICE float step_slope(float biased_dt) const {
    const float step = step_rule.use_softplus ? softplus(biased_dt) : biased_dt;
    const float slope = step_rule.use_softplus ? sigmoid(biased_dt) : 1.0F;
    return step < step_rule.low || step > step_rule.high ? 0.0F : slope;
  }
};

extern const Kernel<BackwardProblem> backward_sm90;
extern const Kernel<BackwardProblem> backward_gpu;

}  // namespace tegula::ssd
