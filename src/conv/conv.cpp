#include "tegula/conv.h"

#include "conv/checks.h"
#include "conv/cpu_states.h"
#include "cpu/level.h"
#include "ssd/pools.h"

namespace tegula {
namespace {

using conv::BackwardProblem;
using conv::Filter;
using conv::most_tokens;
using conv::Pool;
using conv::Problem;
using conv::StepProblem;
using ssd::PoolEntries;

const Operation<Problem> forward_kernels("causal_conv",
                                         {
#if TEGULA_WITH_GPU
                                             &conv::forward_gpu,
#endif
                                         },
                                         cpu::kernels<Problem>());

const Operation<BackwardProblem> backward_kernels("causal_conv_backward",
                                                  {
#if TEGULA_WITH_GPU
                                                      &conv::backward_gpu,
#endif
                                                  },
                                                  cpu::kernels<BackwardProblem>());

const Operation<StepProblem> step_kernels("causal_conv_step",
                                          {
#if TEGULA_WITH_GPU
                                              &conv::step_gpu,
#endif
                                          },
                                          cpu::kernels<StepProblem>());

Filter read_filter(Operands& operands, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                   bool silu) {
  const Argument input = operands.read_floats("x", x).shape({{"batch"}, {"length"}, {"channels"}});
  const int channels = counted(input, "channels", x.shape[2], 1 << 24);
  if (channels == 0) input.refuse("must have at least 1 channel, found 0");
  const int batch = counted(input, "rows", x.shape[0], most_tokens);
  const int length = counted(input, "tokens a row", x.shape[1], most_tokens / std::max(batch, 1));
  const Argument taps = operands.read_floats("weight", weight).shape({{"channels", channels}, {"width"}});
  const int width = conv::checked_width(taps, weight.shape[1]);
  if (bias) operands.read_floats("bias", *bias).shape({{"channels", channels}});
  return {.batch = batch,
          .length = length,
          .channels = channels,
          .width = width,
          .silu = silu,
          .x = View<3>(x),
          .weight = View<2>(weight),
          .bias = View<1>(bias)};
}

Pool read_pool(Operands& operands, const CausalConv& conv, const Problem& p, std::string_view name,
               const Tensor& states, std::string_view slots_name = {}, const std::optional<Tensor>& slots = {}) {
  return ssd::read_pool(operands, name, states, slots_name, slots, PoolEntries::of(conv, p.batch, p.sequences),
                        Axis{"channels", p.channels}, Axis{"width - 1", p.width - 1});
}

Pool read_states(Operands& operands, const CausalConv& conv, const Problem& p, std::string_view name,
                 std::string_view slots_name, const std::optional<StatePool>& given) {
  if (!given) return {};
  const Pool pool = read_pool(operands, conv, p, name, given->states, slots_name, given->slots);

  // With no tokens there is no label to read, so none that names a slot.
  return conv.seq_idx && given->slots && (p.tokens() == 0 || pool.entries == 0) ? Pool{} : pool;
}

Problem read_inputs(Operands& operands, const CausalConv& conv) {
  Problem p{read_filter(operands, conv.x, conv.weight, conv.bias, conv.silu)};
  if (conv.cu_seqlens) p.sequences = operands.read_starts(*conv.cu_seqlens, p.batch, conv.seq_idx.has_value());
  p.cu_seqlens = View<1>(conv.cu_seqlens);
  if (conv.seq_idx) operands.read_indices("seq_idx", *conv.seq_idx).shape({{"batch", p.batch}, {"length", p.length}});
  if (p.length > 0) p.seq_idx = View<2>(conv.seq_idx);
  p.initial = read_states(operands, conv, p, "initial_states", "initial_slots", conv.initial);
  return p;
}

BackwardProblem backward_problem(const CausalConv& conv, const CausalConvGradients& gradients) {
  Operands operands("causal_conv_backward", conv.x);
  Problem p = read_inputs(operands, conv);
  operands.read_like("dout", gradients.out, conv.x);
  p.out = View<3>(gradients.out);
  if (gradients.final) read_pool(operands, conv, p, "dfinal", *gradients.final);
  operands.write_like("dx", gradients.x, conv.x);
  operands.write_like("dweight", gradients.weight, conv.weight);
  operands.write_like("dbias", gradients.bias, conv.bias);
  ssd::write_dinitial(operands, gradients.initial, conv.initial);
  return {p,
          View<3>(gradients.x),
          View<2>(gradients.weight),
          View<1>(gradients.bias),
          View<3>(gradients.initial),
          View<3>(gradients.final)};
}

}  // namespace

void causal_conv(const CausalConv& conv, const Tensor& out, const std::optional<StatePool>& final,
                 const Context& context) {
  Operands operands("causal_conv", conv.x);
  Problem p = read_inputs(operands, conv);
  operands.write_like("out", out, conv.x);
  p.out = View<3>(out);
  p.final = read_states(operands, conv, p, "final_states", "final_slots", final);
  if (final) operands.write("final_states", final->states, {ssd::states_of(conv.initial)});
  forward_kernels.run(p, conv.x.device, context);
}

size_t causal_conv_backward_workspace(const CausalConv& conv, const CausalConvGradients& gradients,
                                      std::string_view kernel) {
  return backward_kernels.workspace(backward_problem(conv, gradients), conv.x.device, kernel);
}

void causal_conv_backward(const CausalConv& conv, const CausalConvGradients& gradients, const Context& context) {
  backward_kernels.run(backward_problem(conv, gradients), conv.x.device, context);
}

void causal_conv_step(const CausalConvStep& step, const Context& context) {
  Operands operands("causal_conv_step", step.x);
  StepProblem p{read_filter(operands, step.x, step.weight, step.bias, step.silu)};
  const Axis batch{"batch", p.batch};
  if (step.positions) operands.read_list("positions", *step.positions, batch);
  p.positions = View<1>(step.positions);
  p.pool = ssd::read_pool(operands, "state", step.state, "slots", step.slots, {batch, batch, step.pad_slot},
                          Axis{"channels", p.channels}, Axis{"size"});
  p.size = conv::checked_history(operands.named("state", step.state), step.state.shape[2], p.width);
  operands.write("state", step.state);
  operands.write_like("out", step.out, step.x);
  p.out = View<3>(step.out);
  step_kernels.run(p, step.x.device, context);
}

}  // namespace tegula
