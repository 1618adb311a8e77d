#include "tegula/ssd.h"

#include "bindings/call.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;

SsdScan inputs(const Call& call, AnyView x, AnyView dt, AnyView A, AnyView B, AnyView C, AnyView D, AnyView z,
               AnyView dt_bias, AnyView initial_states, AnyView initial_slots, AnyView cu_seqlens, AnyView seq_idx,
               bool dt_softplus, double dt_min, double dt_max, int64_t pad_slot) {
  return {.x = call.tensor("x", x),
          .dt = call.tensor("dt", dt),
          .A = call.tensor("A", A),
          .B = call.tensor("B", B),
          .C = call.tensor("C", C),
          .out = {},
          .D = call.optional("D", D),
          .z = call.optional("z", z),
          .dt_bias = call.optional("dt_bias", dt_bias),
          .dt_softplus = dt_softplus,
          .dt_min = static_cast<float>(dt_min),
          .dt_max = static_cast<float>(dt_max),
          .cu_seqlens = call.optional("cu_seqlens", cu_seqlens),
          .seq_idx = call.optional("seq_idx", seq_idx),
          .initial = call.pool("initial_states", initial_states, "initial_slots", initial_slots),
          .pad_slot = pad_slot};
}

void run_ssd_scan(AnyView x, AnyView dt, AnyView A, AnyView B, AnyView C, AnyView out, AnyView D, AnyView z,
                  AnyView dt_bias, bool dt_softplus, double dt_min, double dt_max, AnyView cu_seqlens, AnyView seq_idx,
                  AnyView initial_states, AnyView initial_slots, AnyView final_states, AnyView final_slots,
                  AnyView save_positions, AnyView saved_states, AnyView saved_slots, int64_t pad_slot,
                  ffi::Optional<ffi::String> kernel) {
  Call call("ssd_scan", std::move(kernel));
  SsdScan scan = inputs(call, x, dt, A, B, C, D, z, dt_bias, initial_states, initial_slots, cu_seqlens, seq_idx,
                        dt_softplus, dt_min, dt_max, pad_slot);
  scan.out = call.tensor("out", out);
  scan.final = call.pool("final_states", final_states, "final_slots", final_slots);
  scan.save_positions = call.optional("save_positions", save_positions);
  scan.saved = call.pool("saved_states", saved_states, "saved_slots", saved_slots);
  ssd_scan(scan, call.context(scan.x.device));
}

void run_ssd_scan_backward(AnyView x, AnyView dt, AnyView A, AnyView B, AnyView C, AnyView D, AnyView z,
                           AnyView dt_bias, AnyView initial_states, AnyView initial_slots, AnyView cu_seqlens,
                           AnyView seq_idx, AnyView dout, AnyView dfinal, AnyView dx, AnyView ddt, AnyView dA,
                           AnyView dB, AnyView dC, AnyView dD, AnyView dz, AnyView ddt_bias, AnyView dinitial,
                           bool dt_softplus, double dt_min, double dt_max, int64_t pad_slot,
                           ffi::Optional<ffi::String> kernel) {
  Call call("ssd_scan_backward", std::move(kernel));
  const SsdScan scan = inputs(call, x, dt, A, B, C, D, z, dt_bias, initial_states, initial_slots, cu_seqlens, seq_idx,
                              dt_softplus, dt_min, dt_max, pad_slot);
  const SsdScanGradients gradients{.out = call.tensor("dout", dout),
                                   .final = call.optional("dfinal", dfinal),
                                   .x = call.tensor("dx", dx),
                                   .dt = call.tensor("ddt", ddt),
                                   .A = call.tensor("dA", dA),
                                   .B = call.tensor("dB", dB),
                                   .C = call.tensor("dC", dC),
                                   .D = call.optional("dD", dD),
                                   .z = call.optional("dz", dz),
                                   .dt_bias = call.optional("ddt_bias", ddt_bias),
                                   .initial = call.optional("dinitial", dinitial)};
  ssd_scan_backward(scan, gradients, call.context(scan.x.device));
}

void run_ssd_step(AnyView state, AnyView x, AnyView dt, AnyView A, AnyView B, AnyView C, AnyView out, AnyView D,
                  AnyView z, AnyView dt_bias, bool dt_softplus, double dt_min, double dt_max, AnyView slots,
                  AnyView write_slots, int64_t pad_slot, ffi::Optional<ffi::String> kernel) {
  Call call("ssd_step", std::move(kernel));
  const SsdStep step{
      .state = call.tensor("state", state),
      .x = call.tensor("x", x),
      .dt = call.tensor("dt", dt),
      .A = call.tensor("A", A),
      .B = call.tensor("B", B),
      .C = call.tensor("C", C),
      .out = call.tensor("out", out),
      .D = call.optional("D", D),
      .z = call.optional("z", z),
      .dt_bias = call.optional("dt_bias", dt_bias),
      .dt_softplus = dt_softplus,
      .dt_min = static_cast<float>(dt_min),
      .dt_max = static_cast<float>(dt_max),
      .slots = call.optional("slots", slots),
      .write_slots = call.optional("write_slots", write_slots),
      .pad_slot = pad_slot,
  };
  ssd_step(step, call.context(step.state.device));
}

}  // namespace

TEGULA_EXPORT(run_ssd_scan);
TEGULA_EXPORT(run_ssd_scan_backward);
TEGULA_EXPORT(run_ssd_step);

}  // namespace tegula::bindings
