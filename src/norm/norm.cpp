#include "tegula/norm.h"

#include "cpu/level.h"
#include "norm/checks.h"
#include "norm/problem.h"
#include "runtime/operands.h"

namespace tegula {
namespace {

using norm::BackwardProblem;
using norm::Problem;

const Operation<Problem> forward_kernels("rms_norm",
                                         {
#if TEGULA_WITH_GPU
                                             &norm::forward_gpu,
#endif
                                         },
                                         cpu::kernels<Problem>());

const Operation<BackwardProblem> backward_kernels("rms_norm_backward",
                                                  {
#if TEGULA_WITH_GPU
                                                      &norm::backward_gpu,
#endif
                                                  },
                                                  cpu::kernels<BackwardProblem>());

Problem read_inputs(std::string_view operation, Operands& operands, const RmsNorm& norm) {
  const Argument x = operands.read_floats("x", norm.x).shape({{"rows"}, {"channels"}});
  const int channels = counted(x, "channels", norm.x.shape[1], 1 << 24);
  if (channels == 0) x.refuse("must have at least 1 channel, found 0");
  const int64_t group_size = norm.group_size.value_or(channels);
  norm::check_options(operation, "group_size", group_size, channels, norm.eps);
  const auto groups = static_cast<int>(channels / group_size);
  operands.read_floats("weight", norm.weight).shape({{"channels", channels}});
  if (norm.bias) operands.read_floats("bias", *norm.bias).shape({{"channels", channels}});
  if (norm.z) operands.read_like("z", *norm.z, norm.x);
  return {.rows = counted(x, "rows", norm.x.shape[0], most_counted / groups),
          .groups = groups,
          .group_size = static_cast<int>(group_size),
          .eps = norm.eps,
          .gates_input = norm.z && !norm.norm_before_gate,
          .gates_output = norm.z && norm.norm_before_gate,
          .x = View<2>(norm.x),
          .z = View<2>(norm.z),
          .weight = View<1>(norm.weight),
          .bias = View<1>(norm.bias)};
}

BackwardProblem backward_problem(const RmsNorm& norm, const RmsNormGradients& gradients) {
  Operands operands("rms_norm_backward", norm.x);
  Problem p = read_inputs("rms_norm_backward", operands, norm);
  operands.read_like("dout", gradients.out, norm.x);
  operands.write_like("dx", gradients.x, norm.x);
  operands.write_like("dz", gradients.z, norm.z);
  operands.write_like("dweight", gradients.weight, norm.weight);
  operands.write_like("dbias", gradients.bias, norm.bias);
  p.out = View<2>(gradients.out);
  return {p, View<2>(gradients.x), View<2>(gradients.z), View<2>(gradients.weight), View<1>(gradients.bias)};
}

}  // namespace

void rms_norm(const RmsNorm& norm, const Tensor& out, const Context& context) {
  Operands operands("rms_norm", norm.x);
  Problem p = read_inputs("rms_norm", operands, norm);
  operands.write_like("out", out, norm.x);
  p.out = View<2>(out);
  forward_kernels.run(p, norm.x.device, context);
}

size_t rms_norm_backward_workspace(const RmsNorm& norm, const RmsNormGradients& gradients, std::string_view kernel) {
  return backward_kernels.workspace(backward_problem(norm, gradients), norm.x.device, kernel);
}

void rms_norm_backward(const RmsNorm& norm, const RmsNormGradients& gradients, const Context& context) {
  backward_kernels.run(backward_problem(norm, gradients), norm.x.device, context);
}

}  // namespace tegula
