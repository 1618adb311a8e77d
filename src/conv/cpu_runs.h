// The convolution on tensors whose tokens are contiguous. A vector holds neighbouring tokens of one channel, and a task
// takes a vector's worth of channels, one after another, along one part of the tokens.
#pragma once

#include <algorithm>

#include "conv/cpu_columns.h"
#include "cpu/channels.h"
#include "cpu/kernel.h"

namespace tegula::conv::inline TEGULA_CPU_LEVEL {

constexpr int run_tokens = 8192;  ///< Of a part.

/// A run costs as much to start as 10 to 20 tokens do to gather.
inline bool has_runs(const Problem& p) { return p.length >= 20 && p.x.strides[1] == 1 && p.x.strides[2] != 1; }

/// One channel of a sequence, from `first` up to `last`. `What` holds for the tensors' whole vectors.
template <cpu::Known What>
class Run {
 public:
  /// The channel is in a lane of `taps`.
  Run(const Sequence& sequence, int first, int last, int channel, const VectorTaps& taps)
      : sequence_(sequence), first_(first), count_(last - first), channel_(channel) {
    for (int k = 0; k < most_width; ++k) taps_.weights[k] = cpu::broadcast(taps.weights[k][channel % lanes]);
    taps_.bias = cpu::broadcast(taps.bias[channel % lanes]);
  }

  void forward(const Problem& p) const {
    const Line x = line(p.x, count_);
    const Line out = line(p.out, count_);
    const bool silu = p.silu;
    Floats early = before(p);
    const auto step = [&]<cpu::Known Known>(int token) {
      const Floats own = x.as<Known>().load(token);
      out.as<Known>().store(token, taps_.output(history(std::exchange(early, own), own), own, silu));
    };
    int token = 0;
    for (; token + lanes <= count_; token += lanes) step.template operator()<What>(token);
    if (token < count_) step.template operator()<cpu::Known::nothing>(token);
  }

  /// An input's gradient needs those of the next three sums, so dx trails the walk by a vector. The terms of the
  /// filter's gradient are added to the channel's lane of `totals`.
  void backward(const BackwardProblem& p, Floats (&totals)[most_width + 1]) const {
    const int readable = std::min(sequence_.end - first_, count_ + most_history);
    const Line x = line(p.x, readable);
    const Line dout = line(p.out, readable);
    const Line dx = line(p.dx, count_);
    const bool silu = p.silu;
    Floats early = before(p);
    Floats early_dsum{};
    Floats terms[most_width + 1] = {};
    const auto dsum_at = [&]<cpu::Known Known>(int token, Floats(&sums)[most_width + 1]) {
      const Floats own = x.as<Known>().load(token);
      const History<Floats> inputs = history(std::exchange(early, own), own);
      const Floats dsum = taps_.dsum(inputs, own, dout.as<Known>().load(token), silu);
      add_terms(sums, inputs, own, dsum);
      return dsum;
    };
    const auto store_before = [&](const Line& target, int token, Floats dsum) {
      const History<Floats> dsums{{early_dsum, between<1>(early_dsum, dsum), between<2>(early_dsum, dsum)}};
      if (token > 0) target.store(token - lanes, taps_.dx(dsums, between<most_history>(early_dsum, dsum)));
      early_dsum = dsum;
    };

    int token = 0;
    for (; token + lanes <= count_; token += lanes) {
      store_before(dx.as<What>(), token, dsum_at.template operator()<What>(token, terms));
    }
    for (; token < count_ + lanes; token += lanes) {
      Floats dsum{};
      if (token < readable) {
        Floats last_terms[most_width + 1] = {};
        const cpu::Integers tokens = cpu::lane_numbers + token;
        dsum = dsum_at.template operator()<cpu::Known::nothing>(token, last_terms);
        dsum = tokens < readable ? dsum : Floats{};
        for (int k = 0; k <= most_width; ++k) terms[k] += tokens < count_ ? last_terms[k] : Floats{};
      }
      store_before(dx, token, dsum);
    }
    for (int k = 0; k <= most_width; ++k) totals[k] += with_lane(Floats{}, channel_ % lanes, cpu::total(terms[k]));
  }

 private:
  // Assigning to a lane would go through memory.
  static Floats with_lane(Floats values, int lane, float value) {
    return cpu::lane_numbers == lane ? cpu::broadcast(value) : values;
  }

  // The vector that starts `Offset` tokens into the first of two.
  template <int Offset>
  static Floats between(Floats early, Floats late) {
    return cpu::shuffle(early, late, [](int i) { return i + Offset; });
  }

  // What each token of `late` has before it.
  static History<Floats> history(Floats early, Floats late) {
    return {{between<lanes - 3>(early, late), between<lanes - 2>(early, late), between<lanes - 1>(early, late)}};
  }

  [[nodiscard]] Line line(const View<3>& view, int size) const {
    return Line::along(view, 1, size, sequence_.row, first_, channel_);
  }

  // The inputs before the run, in the last lanes.
  [[nodiscard]] Floats before(const Problem& p) const {
    Floats inputs{};
    for (int k = 1; k <= most_history; ++k)
      inputs = with_lane(inputs, lanes - k, p.input(sequence_, first_ - k, channel_));
    return inputs;
  }

  const Sequence& sequence_;
  int first_;
  int count_;
  int channel_;
  VectorTaps taps_;
};

/// Calls `visit(run)` for each channel of each sequence's share of a part, and gives gaps zeros in `written`.
template <cpu::Known What, class Visit>
[[gnu::noinline, gnu::flatten]] void for_each_run(const Problem& p, const View<3>& written, Part part, AnyChannels at,
                                                  Visit visit) {
  const VectorTaps taps = load_taps(p, at);
  const auto clear = [&](int row, int first, int last) {
    for (int channel = at.first; channel < at.end; ++channel) {
      const Line gap = Line::along(written, 1, last - first, row, first, channel);
      for (int token = 0; token < last - first; token += lanes) gap.store(token, Floats{});
    }
  };
  for_each_stretch(p, part, clear, [&](const Sequence& sequence, int first, int last) {
    for (int channel = at.first; channel < at.end; ++channel) visit(Run<What>(sequence, first, last, channel, taps));
  });
}

/// Calls `task.operator()<Known>(part, channels)` from several threads.
template <class Task>
void share_runs(const Problem& p, int parts, bool is_dense, Task task) {
  const int blocks = ceil_div(p.channels, lanes);
  cpu::for_each_task(int64_t{parts} * blocks, 0.5 * p.tokens() * p.channels, [&](int64_t index, int /*thread*/) {
    const int first = static_cast<int>(index % blocks) * lanes;
    cpu::with_known(p.x.dtype, is_dense, [&]<cpu::Known What>() {
      task.template operator()<What>(static_cast<int>(index / blocks), {first, std::min(first + lanes, p.channels)});
    });
  });
}

inline void forward_runs(const Problem& p) {
  const int parts = ceil_div(p.tokens(), run_tokens);
  share_runs(p, parts, p.out.strides[1] == 1, [&]<cpu::Known What>(int part, AnyChannels at) {
    for_each_run<What>(p, p.out, Part::of(p, part, parts), at, [&](const Run<What>& run) { run.forward(p); });
  });
}

inline void backward_runs(const BackwardProblem& p, const PartialSums& sums) {
  const bool is_dense = p.out.strides[1] == 1 && p.dx.strides[1] == 1;
  share_runs(p, sums.parts, is_dense, [&]<cpu::Known What>(int part, AnyChannels at) {
    Floats totals[most_width + 1] = {};
    for_each_run<What>(p, p.dx, Part::of(p, part, sums.parts), at,
                       [&](const Run<What>& run) { run.backward(p, totals); });
    store_totals(sums, part, at, totals);
  });
}

}  // namespace tegula::conv::inline TEGULA_CPU_LEVEL
