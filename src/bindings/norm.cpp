#include "tegula/norm.h"

#include "bindings/call.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;

RmsNorm inputs(const Call& call, AnyView x, AnyView weight, AnyView bias, AnyView z, double eps, int64_t group_size,
               bool norm_before_gate) {
  return {.x = call.tensor("x", x),
          .weight = call.tensor("weight", weight),
          .bias = call.optional("bias", bias),
          .z = call.optional("z", z),
          .eps = static_cast<float>(eps),
          .group_size = group_size,
          .norm_before_gate = norm_before_gate};
}

void run_rms_norm(AnyView x, AnyView weight, AnyView bias, AnyView z, AnyView out, double eps, int64_t group_size,
                  bool norm_before_gate, ffi::Optional<ffi::String> kernel) {
  Call call("rms_norm", std::move(kernel));
  const RmsNorm norm = inputs(call, x, weight, bias, z, eps, group_size, norm_before_gate);
  rms_norm(norm, call.tensor("out", out), call.context(norm.x.device));
}

void run_rms_norm_backward(AnyView x, AnyView weight, AnyView bias, AnyView z, AnyView dout, AnyView dx,
                           AnyView dweight, AnyView dbias, AnyView dz, double eps, int64_t group_size,
                           bool norm_before_gate, ffi::Optional<ffi::String> kernel) {
  Call call("rms_norm_backward", std::move(kernel));
  const RmsNorm norm = inputs(call, x, weight, bias, z, eps, group_size, norm_before_gate);
  const RmsNormGradients gradients{.out = call.tensor("dout", dout),
                                   .x = call.tensor("dx", dx),
                                   .weight = call.tensor("dweight", dweight),
                                   .bias = call.optional("dbias", dbias),
                                   .z = call.optional("dz", dz)};
  rms_norm_backward(norm, gradients, call.context(norm.x.device));
}

}  // namespace

TEGULA_EXPORT(run_rms_norm);
TEGULA_EXPORT(run_rms_norm_backward);

}  // namespace tegula::bindings
