// The step on a CPU. A task takes a few channels of one head through all tokens.
#include <algorithm>

#include "cpu/kernel.h"
#include "ssd/cpu_terms.h"
#include "ssd/recurrence.h"
#include "ssd/step_problem.h"

namespace tegula::ssd::inline TEGULA_CPU_LEVEL {
namespace {

constexpr int most_channels = 64;
constexpr int prefetch_distance = 512;  // In elements.
constexpr int state_vectors = most_state / lanes;

class Task {
 public:
  Task(const StepProblem& problem, int row, int head, int first_channel, int channels)
      : p_(problem), row_(row), head_(head), first_(first_channel), channels_(channels) {}

  void run() {
    const int read_slot = p_.pool.slot_of(row_);
    const bool is_padding = p_.is_padding(row_, read_slot);
    if (read_slot == no_slot) std::fill_n(carried_, channels_ * vectors_, Floats{});
    for (int token = 0; token < p_.tokens; ++token) {
      if (!is_padding) advance(token, token == 0 ? read_slot : no_slot, p_.write_slot(row_, token, read_slot));
      write_output(token, is_padding);
    }
  }

 private:
  // Without a slot to read, the state is the one carried from the token before.
  void advance(int token, int read_slot, int write_slot) {
    const int group = head_ / (p_.heads / p_.groups);
    const Line B(p_.B, p_.state, row_, token, group);
    const Line C(p_.C, p_.state, row_, token, group);
    for (int v = 0; v < vectors_; ++v) {
      B_[v] = B.load(v * lanes);
      C_[v] = C.load(v * lanes);
    }

    for (int c = 0; c < channels_; c += lanes) {
      const auto load = [&](const auto& view, auto... index) {
        return Line(view, channels_, index..., head_, first_).load(c);
      };
      const Floats step =
          steps_for(p_.step_rule, load(p_.dt, row_, token) + (p_.dt_bias ? load(p_.dt_bias) : Floats{}));
      steps_[c / lanes] = step;
      inputs_[c / lanes] = step * load(p_.x, row_, token);
      decays_[c / lanes] = decay_for(step * Line::along(p_.A, 1, channels_, head_, first_).load(c));
    }

    const View<4>& states = p_.pool.states;
    const bool is_usual = !p_.decays_by_element() && p_.tokens == 1 && read_slot != no_slot && write_slot != no_slot;
    cpu::with_known(states.dtype, is_usual && states.strides[3] == 1 && p_.state % lanes == 0,
                    [&]<cpu::Known What>() { advance_states<What>(read_slot, write_slot, token + 1 < p_.tokens); });
  }

  // A known state is one in the usual call: a single token from slot to slot, with one decay a channel.
  template <cpu::Known What>
  void advance_states(int read_slot, int write_slot, bool has_next) {
    constexpr bool usual = What != cpu::Known::nothing;
    const bool reads = usual || read_slot != no_slot;
    const bool writes = usual || write_slot != no_slot;
    const bool carries = !usual && has_next;
    const bool by_element = !usual && p_.decays_by_element();
    const Lines sources(p_.pool.states, 2, channels_, p_.state, std::max(read_slot, 0), head_, first_);
    const Lines targets(p_.pool.states, 2, channels_, p_.state, std::max(write_slot, 0), head_, first_);
    const int vectors = vectors_;
    for (int c = 0; c < sources.count; ++c) {
      const auto own = [&](const Floats& values) { return cpu::broadcast(values[c % lanes]); };
      Decay<Floats> decay{own(decays_[c / lanes].whole), own(decays_[c / lanes].rest)};
      const Floats input = own(inputs_[c / lanes]);
      const Line source = sources[c].as<What>();
      const Line target = targets[c].as<What>();
      Floats* carried = carried_ + static_cast<ptrdiff_t>(c) * vectors;
      Floats sum{};
      for (int v = 0; v < vectors; ++v) {
        if (by_element)
          decay = decay_for(own(steps_[c / lanes]) * Line(p_.A, p_.state, head_, first_ + c).load(v * lanes));
        if (usual) source.prefetch(v * lanes + prefetch_distance);
        const Floats state = decay.apply(reads ? source.load(v * lanes) : carried[v], input * B_[v]);
        if (writes) target.store(v * lanes, state);
        if (carries) carried[v] = state;
        sum += state * C_[v];
      }
      sums_[c / lanes][c % lanes] = cpu::total(sum);
    }
  }

  void write_output(int token, bool is_padding) const {
    const auto line = [&](const View<4>& view) { return Line(view, channels_, row_, token, head_, first_); };
    for (int c = 0; c < channels_; c += lanes) {
      Floats y = sums_[c / lanes];
      if (p_.D && !is_padding) y += Line(p_.D, channels_, head_, first_).load(c) * line(p_.x).load(c);
      if (p_.z && !is_padding) y *= cpu::silu(line(p_.z).load(c));
      line(p_.out).store(c, y);
    }
  }

  [[gnu::always_inline]] static Decay<Floats> decay_for(Floats log_decay) {
    const Floats exponent = log_decay * log2_e;
    return decay_of(exponent, cpu::power_of_two(exponent));
  }

  const StepProblem& p_;
  int row_;
  int head_;
  int first_;
  int channels_;
  int vectors_ = ceil_div(p_.state, lanes);
  Floats sums_[most_channels / lanes] = {};
  Floats steps_[most_channels / lanes];
  Floats inputs_[most_channels / lanes];
  Decay<Floats> decays_[most_channels / lanes];
  Floats B_[state_vectors];
  Floats C_[state_vectors];
  Floats carried_[2 * state_vectors];  ///< [channel][vector]
};

void run(const StepProblem& p, const Resources& /*resources*/) {
  const int channels = std::min(most_channels, 2 * state_vectors / ceil_div(p.state, lanes));
  const int blocks = ceil_div(p.head_dim, channels);
  const double nanoseconds = 0.08 * p.batch * p.tokens * p.heads * p.head_dim * (p.state + 32);
  cpu::for_each_task(int64_t{p.batch} * p.heads * blocks, nanoseconds, [&](int64_t task, int /*thread*/) {
    const auto row_head = static_cast<int>(task / blocks);
    const int first = static_cast<int>(task % blocks) * channels;
    Task(p, row_head / p.heads, row_head % p.heads, first, std::min(channels, p.head_dim - first)).run();
  });
}

constexpr Kernel<StepProblem> step_kernel{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = run};

}  // namespace
}  // namespace tegula::ssd::inline TEGULA_CPU_LEVEL

template <>
const tegula::Kernel<tegula::ssd::StepProblem>* tegula::cpu::kernel<tegula::ssd::StepProblem, tegula::cpu::level>() {
  return &ssd::step_kernel;
}
