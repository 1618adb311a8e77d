#include "tegula/mixer.h"

#include <algorithm>

#include "bindings/call.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;

// Packed tokens leave off the batch axis, 0, and a step of one token the tokens axis, 1. `rank` includes it.
Tensor with_axis(Tensor tensor, int axis, int rank = 3) {
  if (tensor.rank != rank - 1) return tensor;
  for (auto* sizes : {&tensor.shape, &tensor.strides})
    std::shift_right(sizes->begin() + axis, sizes->begin() + rank, 1);
  tensor.rank = rank;
  tensor.shape[axis] = 1;
  return tensor;
}

std::optional<Tensor> with_batch(const std::optional<Tensor>& tensor, int rank = 3) {
  return tensor ? std::optional(with_axis(*tensor, 0, rank)) : std::nullopt;
}

MixerWeights weights(const Call& call, AnyView conv_weight, AnyView conv_bias, AnyView dt_bias, AnyView A, AnyView D,
                     AnyView norm_weight) {
  return {.conv_weight = call.tensor("conv_weight", conv_weight),
          .conv_bias = call.optional("conv_bias", conv_bias),
          .dt_bias = call.optional("dt_bias", dt_bias),
          .A = call.tensor("A", A),
          .D = call.optional("D", D),
          .norm_weight = call.optional("norm_weight", norm_weight)};
}

MixerOptions options(int64_t groups, bool silu, double dt_min, double dt_max, double eps,
                     ffi::Optional<int64_t> norm_group_size, bool norm_before_gate, int64_t pad_slot) {
  return {.groups = groups,
          .silu = silu,
          .dt_min = static_cast<float>(dt_min),
          .dt_max = static_cast<float>(dt_max),
          .eps = static_cast<float>(eps),
          .norm_group_size = norm_group_size.has_value() ? std::optional(norm_group_size.value()) : std::nullopt,
          .norm_before_gate = norm_before_gate,
          .pad_slot = pad_slot};
}

Mamba2Mixer inputs(const Call& call, AnyView zxbcdt, const MixerWeights& weights, AnyView initial_conv_states,
                   AnyView initial_states, AnyView initial_slots, AnyView cu_seqlens, AnyView seq_idx,
                   AnyView convolved, AnyView scanned, const MixerOptions& options) {
  return {.zxbcdt = with_axis(call.tensor("zxbcdt", zxbcdt), 0),
          .weights = weights,
          .options = options,
          .cu_seqlens = call.optional("cu_seqlens", cu_seqlens),
          .seq_idx = with_batch(call.optional("seq_idx", seq_idx), 2),
          .initial = {call.optional("initial_conv_states", initial_conv_states),
                      call.optional("initial_states", initial_states), call.optional("initial_slots", initial_slots)},
          .convolved = with_axis(call.tensor("convolved", convolved), 0),
          .scanned = with_batch(call.optional("scanned", scanned))};
}

void run_mamba2_mixer(AnyView zxbcdt, AnyView conv_weight, AnyView conv_bias, AnyView dt_bias, AnyView A, AnyView D,
                      AnyView norm_weight, AnyView initial_conv_states, AnyView initial_states, AnyView initial_slots,
                      AnyView cu_seqlens, AnyView seq_idx, AnyView convolved, AnyView scanned, AnyView out,
                      AnyView final_conv_states, AnyView final_states, AnyView final_slots, int64_t groups, bool silu,
                      double dt_min, double dt_max, double eps, ffi::Optional<int64_t> norm_group_size,
                      bool norm_before_gate, int64_t pad_slot, ffi::Optional<ffi::String> kernel) {
  Call call("mamba2_mixer", std::move(kernel));
  const Mamba2Mixer mixer =
      inputs(call, zxbcdt, weights(call, conv_weight, conv_bias, dt_bias, A, D, norm_weight), initial_conv_states,
             initial_states, initial_slots, cu_seqlens, seq_idx, convolved, scanned,
             options(groups, silu, dt_min, dt_max, eps, norm_group_size, norm_before_gate, pad_slot));
  const MixerStates final{call.optional("final_conv_states", final_conv_states),
                          call.optional("final_states", final_states), call.optional("final_slots", final_slots)};
  mamba2_mixer(mixer, with_axis(call.tensor("out", out), 0), final, call.context(mixer.zxbcdt.device));
}

void run_mamba2_mixer_backward(AnyView zxbcdt, AnyView conv_weight, AnyView conv_bias, AnyView dt_bias, AnyView A,
                               AnyView D, AnyView norm_weight, AnyView initial_conv_states, AnyView initial_states,
                               AnyView initial_slots, AnyView cu_seqlens, AnyView seq_idx, AnyView convolved,
                               AnyView scanned, AnyView dout, AnyView dfinal_conv, AnyView dfinal, AnyView dzxbcdt,
                               AnyView dconv_weight, AnyView dconv_bias, AnyView ddt_bias, AnyView dA, AnyView dD,
                               AnyView dnorm_weight, AnyView dinitial_conv, AnyView dinitial, AnyView dconvolved,
                               int64_t groups, bool silu, double dt_min, double dt_max, double eps,
                               ffi::Optional<int64_t> norm_group_size, bool norm_before_gate, int64_t pad_slot,
                               ffi::Optional<ffi::String> kernel) {
  Call call("mamba2_mixer_backward", std::move(kernel));
  const Mamba2Mixer mixer =
      inputs(call, zxbcdt, weights(call, conv_weight, conv_bias, dt_bias, A, D, norm_weight), initial_conv_states,
             initial_states, initial_slots, cu_seqlens, seq_idx, convolved, scanned,
             options(groups, silu, dt_min, dt_max, eps, norm_group_size, norm_before_gate, pad_slot));
  const Mamba2MixerGradients gradients{
      .out = with_axis(call.tensor("dout", dout), 0),
      .final_conv = call.optional("dfinal_conv", dfinal_conv),
      .final_scan = call.optional("dfinal", dfinal),
      .zxbcdt = with_axis(call.tensor("dzxbcdt", dzxbcdt), 0),
      .weights = weights(call, dconv_weight, dconv_bias, ddt_bias, dA, dD, dnorm_weight),
      .initial_conv = call.optional("dinitial_conv", dinitial_conv),
      .initial_scan = call.optional("dinitial", dinitial),
      .convolved = with_axis(call.tensor("dconvolved", dconvolved), 0)};
  mamba2_mixer_backward(mixer, gradients, call.context(mixer.zxbcdt.device));
}

void run_mamba2_mixer_step(AnyView conv_state, AnyView state, AnyView zxbcdt, AnyView conv_weight, AnyView conv_bias,
                           AnyView dt_bias, AnyView A, AnyView D, AnyView norm_weight, AnyView out, AnyView slots,
                           int64_t groups, bool silu, double dt_min, double dt_max, double eps,
                           ffi::Optional<int64_t> norm_group_size, bool norm_before_gate, int64_t pad_slot,
                           ffi::Optional<ffi::String> kernel) {
  Call call("mamba2_mixer_step", std::move(kernel));
  const Mamba2MixerStep step{
      .conv_state = call.tensor("conv_state", conv_state),
      .state = call.tensor("state", state),
      .zxbcdt = with_axis(call.tensor("zxbcdt", zxbcdt), 1),
      .out = with_axis(call.tensor("out", out), 1),
      .weights = weights(call, conv_weight, conv_bias, dt_bias, A, D, norm_weight),
      .options = options(groups, silu, dt_min, dt_max, eps, norm_group_size, norm_before_gate, pad_slot),
      .slots = call.optional("slots", slots)};
  mamba2_mixer_step(step, call.context(step.zxbcdt.device));
}

}  // namespace

TEGULA_EXPORT(run_mamba2_mixer);
TEGULA_EXPORT(run_mamba2_mixer_backward);
TEGULA_EXPORT(run_mamba2_mixer_step);

}  // namespace tegula::bindings
