// The usual convolution step on a CPU, in vectors of channels.
#pragma once

#include <algorithm>
#include <optional>

#include "conv/cpu_columns.h"
#include "conv/cpu_states.h"
#include "cpu/channels.h"
#include "cpu/kernel.h"

namespace tegula::conv::inline TEGULA_CPU_LEVEL {

constexpr int step_channels = 1024;  ///< Of a task, whose rows share the loads of the weights.

inline void write_zeros(const cpu::Lines& out, int channels) {
  for (int token = 0; token < out.count; ++token) {
    for (int channel = 0; channel < channels; channel += lanes) out[token].store(channel, Floats{});
  }
}

/// Some channels of one slot. Either each channel's `Size` inputs lie together, or each token's channels.
template <int Size, cpu::Known What, bool ByToken>
class StepState {
 public:
  StepState(const View<4>& states, int slot, int first_channel, int channels)
      : line_(Line::along(states, ByToken ? 1 : 2, channels * (ByToken ? 1 : Size), std::max(slot, 0), first_channel)
                  .template as<What>()),
        token_bytes_(states.strides[2] * size_of(states.dtype)) {}

  void prefetch(int channel) const {
    for (int k = 0; k < Size; k += !ByToken && What == cpu::Known::bf16 ? 2 : 1) {
      ByToken ? token(k).prefetch(channel) : line_.prefetch(channel * Size + k * lanes);
    }
  }

  [[nodiscard]] Columns<Size> load(int channel) const {
    if constexpr (!ByToken) return {line_, channel};
    Columns<Size> inputs;
    for (int k = 0; k < Size; ++k) inputs.column[k] = token(k).load(channel);
    return inputs;
  }

  void store(int channel, const Columns<Size>& inputs) const {
    if constexpr (!ByToken) return inputs.store(line_, channel);
    for (int k = 0; k < Size; ++k) token(k).store(channel, inputs.column[k]);
  }

 private:
  [[nodiscard]] Line token(int place) const { return line_.moved(place * token_bytes_); }

  Line line_;
  int64_t token_bytes_;
};

template <int Size, cpu::Known What, bool ByToken>
[[gnu::flatten]] void step_rows(const StepProblem& p, int first_row, int end_row, int first_channel) {
  const int count = std::min(step_channels, p.channels - first_channel);
  std::optional<VectorTaps> filters[step_channels / lanes];
  for (int i = 0; i * lanes < count; ++i) {
    filters[i] = load_taps(p, AnyChannels{first_channel + i * lanes, first_channel + count});
  }

  const bool silu = p.silu;
  const auto states_of = [&](int slot) {
    return StepState<Size, What, ByToken>(p.pool.states, slot, first_channel, count);
  };
  const auto tokens_of = [&](const View<3>& view, int row) {
    cpu::Lines lines(view, 1, p.length, count, row, 0, first_channel);
    lines.first = lines.first.as<What>();
    return lines;
  };
  for (int row = first_row; row < end_row; ++row) {
    const int slot = p.pool.slot_of(row);
    const cpu::Lines out = tokens_of(p.out, row);
    if (slot == no_slot) {
      write_zeros(out, count);
      continue;
    }
    const auto states = states_of(slot);
    const cpu::Lines x = tokens_of(p.x, row);
    const int next = std::min(row + 1, p.batch - 1);
    const auto next_states = states_of(p.pool.slot_of(next));
    const Line next_x = tokens_of(p.x, next).first;
    const Line next_out = tokens_of(p.out, next).first;
    for (int channel = 0; channel < count; channel += lanes) {
      next_states.prefetch(channel);
      next_x.prefetch(channel);
      next_out.prefetch(channel);
      const VectorTaps& taps = *filters[channel / lanes];  // NOLINT(bugprone-unchecked-optional-access)
      Columns<Size> state = states.load(channel);
      Floats(&column)[4] = state.column;
      for (int token = 0; token < x.count; ++token) {
        const Floats input = x[token].load(channel);
        out[token].store(channel, taps.output({{column[Size - 3], column[Size - 2], column[Size - 1]}}, input, silu));
#pragma GCC unroll 4
        for (int k = 0; k < Size; ++k) column[k] = k + 1 < Size ? column[k + 1] : input;
      }
      states.store(channel, state);
    }
  }
}

inline void run_step(const StepProblem& p, const Resources& /*resources*/) {
  if (!p.is_usual()) {
    step_each_channel(p);
    return;
  }

  const int blocks = ceil_div(p.channels, step_channels);
  const auto rows = static_cast<int>(std::clamp<int64_t>(int64_t{p.batch} * blocks / (4 * thread_count()), 1, 32));
  const bool is_dense = p.x.strides[2] == 1 && p.out.strides[2] == 1 && p.channels % lanes == 0;
  cpu::with_known(p.x.dtype, is_dense && p.pool.states.dtype == p.x.dtype, [&]<cpu::Known What>() {
    const auto of_size = [&]<int Size>() {
      return p.has_state_by_token() ? step_rows<Size, What, true> : step_rows<Size, What, false>;
    };
    const auto step =
        p.size == most_width ? of_size.template operator()<most_width>() : of_size.template operator()<most_history>();
    parallel_for(int64_t{ceil_div(p.batch, rows)} * blocks, 0.3 * p.batch * (p.length + 1) * p.channels,
                 [&](int64_t task, int /*thread*/) {
                   const int first = static_cast<int>(task / blocks) * rows;
                   step(p, first, std::min(first + rows, p.batch), static_cast<int>(task % blocks) * step_channels);
                 });
  });
}

}  // namespace tegula::conv::inline TEGULA_CPU_LEVEL
