// The front of the decode step.
#include "tegula/ssd.h"

#include "cpu/level.h"
#include "ssd/checks.h"

namespace tegula {
namespace ssd {
namespace {

const Operation<StepProblem> step_kernels("ssd_step",
                                          {
#if TEGULA_WITH_GPU
                                              &step_gpu,
#endif
                                          },
                                          cpu::kernels<StepProblem>());

class StepChecks {
 public:
  explicit StepChecks(const SsdStep& step)
      : step_(step),
        operands_("ssd_step", step.state, "state"),
        headless_(step.state.rank == 3),
        single_(step.x.rank != step.state.rank) {}

  StepProblem problem() {
    read_sizes();
    read_tokens();
    read_parameters();
    read_slots();
    operands_.write("state", step_.state);
    p_.out = lines("out", step_.out, heads_, channels_);
    operands_.write("out", step_.out);
    return p_;
  }

 private:
  // Checks a tensor of [batch, tokens, axes...], whose tokens axis is absent if x's is.
  template <class... Axes>
  [[nodiscard]] View<4> tokens(std::string_view name, const Tensor& tensor, Axes... axes) {
    Argument argument = operands_.read_floats(name, tensor);
    single_ ? argument.shape({batch_, axes...}) : argument.shape({batch_, tokens_, axes...});
    return with_axis(with_axis(View<4>(tensor), 1, single_), 2, headless_);
  }

  // The same for [batch, tokens, outer, inner], where the Mamba-1 form has no outer axis.
  [[nodiscard]] View<4> lines(std::string_view name, const Tensor& tensor, Axis outer, Axis inner) {
    return headless_ ? tokens(name, tensor, inner) : tokens(name, tensor, outer, inner);
  }

  void read_sizes() {
    Argument state = operands_.read_floats("state", step_.state);
    if (!headless_) state.shape({{"slots"}, {"heads"}, {"head_dim"}, {"state"}});
    const int64_t* last = &step_.state.shape[step_.state.rank - 1];
    p_.heads = headless_ ? 1 : counted(state, "heads", last[-2], most_channels);
    p_.head_dim = counted(state, "channels", last[-1], most_channels / std::max(p_.heads, 1));
    p_.state = state_size(state, last[0]);
    heads_.size = p_.heads;
    channels_ = {headless_ ? "channels" : "head_dim", p_.head_dim};

    p_.x = lines("x", step_.x, heads_, channels_);
    const Argument x = operands_.named("x", step_.x);
    batch_.size = p_.batch = counted(x, "rows", step_.x.shape[0], most_counted / std::max(p_.heads, 1));
    tokens_.size = p_.tokens = single_ ? 1 : step_tokens(x, step_.x.shape[1]);
  }

  void read_tokens() {
    const Axis state{"state", p_.state};
    p_.B = lines("B", step_.B, {"groups"}, state);
    p_.groups = headless_ ? 1 : group_count(operands_.named("B", step_.B), step_.B.shape[step_.B.rank - 2], p_.heads);
    p_.C = lines("C", step_.C, {"groups", p_.groups}, state);
    const bool dt_by_head = !headless_ && step_.dt.rank < step_.x.rank;
    p_.dt = dt_by_head ? tokens("dt", step_.dt, heads_) : lines("dt", step_.dt, heads_, channels_);
    if (step_.z) p_.z = lines("z", *step_.z, heads_, channels_);
  }

  // Checks a parameter of [heads] or [heads, head_dim, axes...]; in the Mamba-1 form, of [channels, axes...].
  template <class... Axes>
  [[nodiscard]] View<2 + sizeof...(Axes)> parameter(std::string_view name, const Tensor& tensor, Axes... axes) {
    Argument argument = operands_.read_floats(name, tensor);
    if (headless_) {
      argument.shape({channels_, axes...});
    } else {
      tensor.rank == 1 ? argument.shape({heads_}) : argument.shape({heads_, channels_, axes...});
    }
    return with_axis(View<2 + sizeof...(Axes)>(tensor), 0, headless_);
  }

  void read_parameters() {
    p_.A = parameter("A", step_.A, Axis{"state", p_.state});
    if (step_.D) p_.D = parameter("D", *step_.D);
    if (step_.dt_bias) p_.dt_bias = parameter("dt_bias", *step_.dt_bias);
    p_.step_rule = step_rule("ssd_step", step_.dt_softplus, step_.dt_min, step_.dt_max);
  }

  void read_slots() {
    const Argument state = operands_.named("state", step_.state);
    const int size = counted(state, "slots", step_.state.shape[0]);
    if (!step_.slots && size != p_.batch) {
      state.refuse("must have a slot for each of the ", p_.batch, " rows unless slots are given, found ", size);
    }
    p_.pool = {.states = with_axis(View<4>(step_.state), 1, headless_),
               .slots = View<1>(step_.slots),
               .size = size,
               .entries = step_.slots ? operands_.read_list("slots", *step_.slots, batch_) : size,
               .pad_slot = step_.pad_slot};
    if (!step_.write_slots) return;
    Argument write_slots = operands_.read_indices("write_slots", *step_.write_slots);
    p_.writes_each_token = step_.write_slots->rank == 2;
    p_.writes_each_token ? write_slots.shape({batch_, tokens_}) : write_slots.shape({batch_});
    p_.write_slots = View<2>(step_.write_slots);
  }

  const SsdStep& step_;
  Operands operands_;
  bool headless_;
  bool single_;
  Axis batch_{"batch"};
  Axis tokens_{"tokens"};
  Axis heads_{"heads"};
  Axis channels_{};
  StepProblem p_{};
};

}  // namespace
}  // namespace ssd

void ssd_step(const SsdStep& step, const Context& context) {
  const ssd::StepProblem problem = ssd::StepChecks(step).problem();
  if (!has_no_channels(problem)) ssd::step_kernels.run(problem, step.state.device, context);
}

}  // namespace tegula
