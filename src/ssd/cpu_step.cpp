// The step on a CPU. A task takes a few channels of one head through all tokens.
#include <algorithm>

#include "cpu/kernel.h"
#include "ssd/recurrence.h"
#include "ssd/step_problem.h"

namespace tegula::ssd::inline TEGULA_CPU_LEVEL {
namespace {

using cpu::broadcast;
using cpu::Floats;
using cpu::lanes;
using cpu::Line;

constexpr int most_channels = 64;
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

    const bool shares_step = p_.dt.strides[3] == 0 && p_.dt_bias.strides[1] == 0 && p_.A.strides[1] == 0;
    const bool carries = token + 1 < p_.tokens;
    const bool by_element = p_.decays_by_element();
    float step = 0;
    Decay<Floats> decay{};
    for (int c = 0; c < channels_; ++c) {
      const int channel = first_ + c;
      if (c == 0 || !shares_step) {
        step = p_.step_rule(p_.dt.load(row_, token, head_, channel) +
                            (p_.dt_bias ? p_.dt_bias.load(head_, channel) : 0.0F));
        if (!by_element) decay = decay_for(step, broadcast(p_.A.load(head_, channel)));
      }
      const float input = step * p_.x.load(row_, token, head_, channel);
      const Line A(p_.A, p_.state, head_, channel);
      const Line source(p_.pool.states, p_.state, std::max(read_slot, 0), head_, channel);
      const Line target(p_.pool.states, p_.state, std::max(write_slot, 0), head_, channel);
      Floats* carried = carried_ + static_cast<ptrdiff_t>(c) * vectors_;
      Floats sum{};
      for (int v = 0, end = vectors_; v < end; ++v) {
        if (by_element) decay = decay_for(step, A.load(v * lanes));
        const Floats state = decay.apply(read_slot == no_slot ? carried[v] : source.load(v * lanes), input * B_[v]);
        if (write_slot != no_slot) target.store(v * lanes, state);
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

  [[gnu::always_inline]] static Decay<Floats> decay_for(float step, Floats a) {
    const Floats exponent = step * a * log2_e;
    return decay_of(exponent, cpu::power_of_two(exponent));
  }

  const StepProblem& p_;
  int row_;
  int head_;
  int first_;
  int channels_;
  int vectors_ = ceil_div(p_.state, lanes);
  Floats sums_[most_channels / lanes] = {};
  Floats B_[state_vectors];
  Floats C_[state_vectors];
  Floats carried_[2 * state_vectors];  ///< [channel][vector]
};

void run(const StepProblem& p, const Resources& /*resources*/) {
  const int channels = std::min(most_channels, 2 * state_vectors / ceil_div(p.state, lanes));
  const int blocks = ceil_div(p.head_dim, channels);
  const double nanoseconds = 0.15 * p.batch * p.tokens * p.heads * p.head_dim * (p.state + 32);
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
