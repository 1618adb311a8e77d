// The usual convolution step on vectors of channels: four taps, and a dense state that is shifted in place.
#pragma once

#include "conv/cpu_states.h"
#include "cpu/kernel.h"

namespace tegula::conv::inline TEGULA_CPU_LEVEL {

using cpu::Floats;
using cpu::lanes;
using cpu::Line;

/// Element i of the result is element `Source{}(i)` of four vectors, laid one after the other.
template <class Source>
[[gnu::always_inline]] inline Floats pick(const Floats (&from)[4], Source /*source*/) {
  constexpr auto within_two = [](int i) { return Source{}(i) % (2 * lanes); };
  return cpu::shuffle(cpu::shuffle(from[0], from[1], within_two), cpu::shuffle(from[2], from[3], within_two),
                      [](int i) { return Source{}(i) < 2 * lanes ? i : i + lanes; });
}

/// A dense tensor of [channel, Size], as a vector of channels for each of its columns.
template <int Size>
struct Columns {
  Floats column[4] = {};

  [[gnu::always_inline]] Columns(const Line& line, int channel) {
    Floats rows[4] = {};
    for (int k = 0; k < Size; ++k) rows[k] = line.load(channel * Size + k * lanes);
    [&]<int... K>(std::integer_sequence<int, K...>) {
      ((column[K] = pick(rows, Across<K>{})), ...);
    }(std::make_integer_sequence<int, Size>());
  }

  [[gnu::always_inline]] void store(const Line& line, int channel) const {
    [&]<int... K>(std::integer_sequence<int, K...>) {
      (line.store(channel * Size + K * lanes, pick(column, Back<K>{})), ...);
    }(std::make_integer_sequence<int, Size>());
  }

 private:
  template <int K>
  struct Across {
    constexpr int operator()(int i) const { return i * Size + K; }
  };
  template <int K>
  struct Back {
    constexpr int operator()(int i) const { return (K * lanes + i) % Size * lanes + (K * lanes + i) / Size; }
  };
};

template <int Size>
void step_row(const StepProblem& p, int row, int first_channel, int end_channel) {
  const int slot = p.pool.slot_of(row);
  const Line weights(p.weight, p.channels * most_width);
  const Line states = Line::along(p.pool.states, 2, p.channels * Size, std::max(slot, 0));
  const cpu::Lines x(p.x, 1, p.length, p.channels, row);
  const cpu::Lines out(p.out, 1, p.length, p.channels, row);
  for (int channel = first_channel; channel < end_channel; channel += lanes) {
    if (slot == no_slot) {
      for (int token = 0; token < out.count; ++token) out[token].store(channel, Floats{});
      continue;
    }
    const Columns<most_width> weight(weights, channel);
    const Floats bias = p.bias ? Line(p.bias, p.channels).load(channel) : Floats{};
    Columns<Size> state(states, channel);
    for (int token = 0; token < x.count; ++token) {
      const Floats input = x[token].load(channel);
      Floats sum = bias;
      for (int k = 0; k < most_history; ++k) sum += weight.column[k] * state.column[Size - most_history + k];
      sum += weight.column[most_history] * input;
      out[token].store(channel, p.silu ? cpu::silu(sum) : sum);
      for (int k = 0; k < Size; ++k) state.column[k] = k + 1 < Size ? state.column[k + 1] : input;
    }
    state.store(states, channel);
  }
}

inline void run_step(const StepProblem& p, const Resources& /*resources*/) {
  constexpr int task_channels = 1024;
  const int64_t* strides = p.pool.states.strides;
  const bool is_dense =
      strides[2] == 1 && strides[1] == p.size && p.weight.strides[1] == 1 && p.weight.strides[0] == p.width;
  if (p.length == 0 || p.positions || p.width != most_width || p.size > most_width || !is_dense) {
    step_each_channel(p);
    return;
  }

  const int blocks = ceil_div(p.channels, task_channels);
  parallel_for(int64_t{p.batch} * blocks, 0.5 * p.batch * (p.length + 1) * p.channels,
               [&](int64_t task, int /*thread*/) {
                 const int first = static_cast<int>(task % blocks) * task_channels;
                 (p.size == most_width ? step_row<most_width>
                                       : step_row<most_history>)(p, static_cast<int>(task / blocks), first,
                                                                 std::min(first + task_channels, p.channels));
               });
}

}  // namespace tegula::conv::inline TEGULA_CPU_LEVEL
