#include "tegula/conv.h"

#include "bindings/call.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;

CausalConv inputs(const Call& call, AnyView x, AnyView weight, AnyView bias, AnyView initial_states,
                  AnyView initial_slots, AnyView cu_seqlens, AnyView seq_idx, bool silu, int64_t pad_slot) {
  return {.x = call.tensor("x", x),
          .weight = call.tensor("weight", weight),
          .bias = call.optional("bias", bias),
          .silu = silu,
          .cu_seqlens = call.optional("cu_seqlens", cu_seqlens),
          .seq_idx = call.optional("seq_idx", seq_idx),
          .initial = call.pool("initial_states", initial_states, "initial_slots", initial_slots),
          .pad_slot = pad_slot};
}

void run_causal_conv(AnyView x, AnyView weight, AnyView bias, AnyView initial_states, AnyView initial_slots,
                     AnyView cu_seqlens, AnyView seq_idx, AnyView out, AnyView final_states, AnyView final_slots,
                     bool silu, int64_t pad_slot, ffi::Optional<ffi::String> kernel) {
  Call call("causal_conv", std::move(kernel));
  const CausalConv conv =
      inputs(call, x, weight, bias, initial_states, initial_slots, cu_seqlens, seq_idx, silu, pad_slot);
  causal_conv(conv, call.tensor("out", out), call.pool("final_states", final_states, "final_slots", final_slots),
              call.context(conv.x.device));
}

void run_causal_conv_backward(AnyView x, AnyView weight, AnyView bias, AnyView initial_states, AnyView initial_slots,
                              AnyView cu_seqlens, AnyView seq_idx, AnyView dout, AnyView dfinal, AnyView dx,
                              AnyView dweight, AnyView dbias, AnyView dinitial, bool silu, int64_t pad_slot,
                              ffi::Optional<ffi::String> kernel) {
  Call call("causal_conv_backward", std::move(kernel));
  const CausalConv conv =
      inputs(call, x, weight, bias, initial_states, initial_slots, cu_seqlens, seq_idx, silu, pad_slot);
  const CausalConvGradients gradients{.out = call.tensor("dout", dout),
                                      .final = call.optional("dfinal", dfinal),
                                      .x = call.tensor("dx", dx),
                                      .weight = call.tensor("dweight", dweight),
                                      .bias = call.optional("dbias", dbias),
                                      .initial = call.optional("dinitial", dinitial)};
  causal_conv_backward(conv, gradients, call.context(conv.x.device));
}

void run_causal_conv_step(AnyView state, AnyView x, AnyView weight, AnyView bias, AnyView out, bool silu, AnyView slots,
                          AnyView positions, int64_t pad_slot, ffi::Optional<ffi::String> kernel) {
  Call call("causal_conv_step", std::move(kernel));
  const CausalConvStep step{.state = call.tensor("state", state),
                            .x = call.tensor("x", x),
                            .weight = call.tensor("weight", weight),
                            .out = call.tensor("out", out),
                            .bias = call.optional("bias", bias),
                            .silu = silu,
                            .slots = call.optional("slots", slots),
                            .positions = call.optional("positions", positions),
                            .pad_slot = pad_slot};
  causal_conv_step(step, call.context(step.x.device));
}

}  // namespace

TEGULA_EXPORT(run_causal_conv);
TEGULA_EXPORT(run_causal_conv_backward);
TEGULA_EXPORT(run_causal_conv_step);

}  // namespace tegula::bindings
