#include "tegula/norm.h"

#include <functional>
#include <numeric>

#include "bindings/call.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;

// A vector, or a contiguous tensor of any rank, as a matrix with the same last axis.
Tensor rows(const Tensor& tensor) {
  if (tensor.rank == 1) return {tensor.data, tensor.dtype, tensor.device, {1, tensor.shape[0]}, {0, tensor.strides[0]}};
  if (tensor.rank < 3 || !tensor.is_contiguous()) return tensor;
  const auto* last = &tensor.shape[tensor.rank - 1];
  const int64_t count = std::accumulate(tensor.shape.data(), last, int64_t{1}, std::multiplies());
  return {tensor.data, tensor.dtype, tensor.device, {count, *last}};
}

std::optional<Tensor> rows(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(rows(*tensor)) : std::nullopt;
}

RmsNorm inputs(const Call& call, AnyView x, AnyView weight, AnyView bias, AnyView z, double eps, int64_t group_size,
               bool norm_before_gate) {
  return {.x = rows(call.tensor("x", x)),
          .weight = call.tensor("weight", weight),
          .bias = call.optional("bias", bias),
          .z = rows(call.optional("z", z)),
          .eps = static_cast<float>(eps),
          .group_size = group_size,
          .norm_before_gate = norm_before_gate};
}

void run_rms_norm(AnyView x, AnyView weight, AnyView bias, AnyView z, AnyView out, double eps, int64_t group_size,
                  bool norm_before_gate, ffi::Optional<ffi::String> kernel) {
  Call call("rms_norm", std::move(kernel));
  const RmsNorm norm = inputs(call, x, weight, bias, z, eps, group_size, norm_before_gate);
  rms_norm(norm, rows(call.tensor("out", out)), call.context(norm.x.device));
}

void run_rms_norm_backward(AnyView x, AnyView weight, AnyView bias, AnyView z, AnyView dout, AnyView dx,
                           AnyView dweight, AnyView dbias, AnyView dz, double eps, int64_t group_size,
                           bool norm_before_gate, ffi::Optional<ffi::String> kernel) {
  Call call("rms_norm_backward", std::move(kernel));
  const RmsNorm norm = inputs(call, x, weight, bias, z, eps, group_size, norm_before_gate);
  const RmsNormGradients gradients{.out = rows(call.tensor("dout", dout)),
                                   .x = rows(call.tensor("dx", dx)),
                                   .weight = call.tensor("dweight", dweight),
                                   .bias = call.optional("dbias", dbias),
                                   .z = rows(call.optional("dz", dz))};
  rms_norm_backward(norm, gradients, call.context(norm.x.device));
}

}  // namespace

TEGULA_EXPORT(run_rms_norm);
TEGULA_EXPORT(run_rms_norm_backward);

}  // namespace tegula::bindings
