// The usual convolution step on a GPU. A thread takes 16 bytes of x. The general step spends most of its time on
// finding out types and sizes.
#pragma once

#include "tegula/math/integer.h"

#include "conv/gpu_filter.h"

namespace tegula::conv {

/// The state has x's type, and holds `Size` inputs.
template <class T, int Size, bool OneToken>
struct WideStep {
  static constexpr int threads = 128;
  using Channels = gpu::Channels<T>;
  using Values = Channels::Values;
  using State = Interleaved<Channels, T, Size>;

  StepProblem p;
  bool is_aligned = gpu::fits(p.x, p.channels);  ///< A few heads put the rows of a projection out of line.
  int row_blocks = ceil_div(p.channels, threads* Channels::width);

  TEGULA_DEVICE void operator()() const {
    const int row = tile::block_index() / row_blocks;
    const Channels at{(tile::block_index() % row_blocks * threads + tile::thread_index()) * Channels::width};
    if (at.first < p.channels) prefetch(row, at);
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    if (at.first >= p.channels) return;
    const int slot = p.pool.slot_of(row);
    const int length = OneToken ? 1 : p.length;
    if (slot == no_slot) {
      for (int token = 0; token < length; ++token) at.store(p.out, Values{}, row, token);
      return;
    }

    const View<4>& states = p.pool.states;
    const bool by_token = p.has_state_by_token();
    T* const state = states.at<T>(slot, at.first);
    const auto kept = [&](int place) {
      return reinterpret_cast<typename Channels::Raw*>(state + place * states.strides[2]);
    };
    auto x = fetch(at, row, 0);
    const Taps<Channels> taps = dense_taps(p, at);
    Values inputs[Size + 1];
    if (by_token) {
      TEGULA_UNROLL
      for (int place = 0; place < Size; ++place) inputs[place] = Channels::widen(tile::load_global(kept(place)));
    } else {
      State::load(inputs, state);
    }

    TEGULA_NO_UNROLL
    for (int token = 0; token < length; ++token) {
      inputs[Size] = Channels::widen(x);
      if (token + 1 < length) x = fetch(at, row, token + 1);
      const History<Values> history{{inputs[Size - 3], inputs[Size - 2], inputs[Size - 1]}};
      at.store(p.out, taps.output(history, inputs[Size], p.silu), row, token);
      TEGULA_UNROLL
      for (int place = 0; place < Size; ++place) inputs[place] = inputs[place + 1];
    }
    if (by_token) {
      TEGULA_UNROLL
      for (int place = 0; place < Size; ++place) tile::store_global(kept(place), Channels::narrow(inputs[place]));
    } else {
      State::store(state, inputs);
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Channels::Raw fetch(Channels at, int row, int token) const {
    if (is_aligned) return at.fetch(p.x, row, token);
    return Channels::narrow(at.gather(p.x, p.x.offset(row, token), p.x.strides[2]));
  }

  // The kernel before may still run, and may write the slots, so only a state that needs none is asked for.
  TEGULA_DEVICE void prefetch(int row, Channels at) const {
    if (row == 0) {
      at.prefetch_parameter(p.weight, most_width);
      at.prefetch_parameter(p.bias);
    }
    if (!p.pool.slots) tile::prefetch_global(p.pool.states.at<T>(row, at.first));
  }
};

inline bool is_wide(const StepProblem& p) {
  const View<4>& states = p.pool.states;
  const auto offsets = static_cast<uintptr_t>(states.strides[0] | (p.has_state_by_token() ? states.strides[2] : 0));
  return p.is_usual() && states.dtype == p.x.dtype &&
         (offsets * size_of(states.dtype) | reinterpret_cast<uintptr_t>(states.data)) % 16 == 0 &&
         has_dense_filter(p) && gpu::fits(p.out, p.channels);
}

}  // namespace tegula::conv
