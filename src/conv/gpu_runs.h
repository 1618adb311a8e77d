// The convolution on tensors whose tokens are contiguous. A lane takes a run of 16 bytes of tokens through a few
// channels, and a warp takes neighbouring runs. A run that a sequence's edge or state disturbs is walked token by
// token.
#pragma once

#include "tegula/math/integer.h"

#include "conv/walk.h"
#include "runtime/channels.h"

namespace tegula::conv {

/// A tensor as [row, channel, token].
inline View<3> by_channel(View<3> view) {
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

/// This lane's run. What `Channels` does for neighbouring channels, it does here for neighbouring tokens. Unless
/// rows are aligned to 16 bytes, the last run of each may be short.
template <class Tokens>
class Run {
 public:
  using Values = Tokens::Values;
  using Single = gpu::Channels<void>;
  static constexpr int threads = 4 * tile::warp_size;

  static constexpr bool is_ragged = Tokens::alignment < 16;

  TEGULA_HOST_DEVICE static int row_runs(const Problem& p) { return ceil_div(p.length, Tokens::width); }
  TEGULA_HOST_DEVICE static int parts(const Problem& p) { return ceil_div(p.batch * row_runs(p), tile::warp_size); }

  /// A warp takes its channels one after another, so it gets many only where enough warps are left to fill the device.
  static int warp_channels(const Problem& p, const DeviceInfo& device) {
    return static_cast<int>(within<int64_t>(int64_t{parts(p)} * p.channels / (16 * device.multiprocessors), 1, 16));
  }
  static int64_t blocks(const Problem& p, int warp_channels) {
    return ceil_div(int64_t{parts(p)} * ceil_div(p.channels, warp_channels) * tile::warp_size, threads);
  }

  /// `lookahead` is the number of tokens after the run that its results depend on.
  TEGULA_DEVICE Run(const Problem& p, int warp_channels, int lookahead) {
    const int64_t warp = int64_t{tile::block_index()} * (threads / tile::warp_size) + tile::warp_index();
    part = static_cast<int>(warp % parts(p));
    first_channel = static_cast<int>(warp / parts(p)) * warp_channels;
    channels = within(p.channels - first_channel, 0, warp_channels);
    const int index = part * tile::warp_size + tile::lane_index();
    if (tile::lane_index() < channels) own_taps_ = Taps<Single>::gather(p, {first_channel + tile::lane_index()});
    row_ = index / row_runs(p);
    if (row_ >= p.batch) return;
    at_.first = (index - row_ * row_runs(p)) * Tokens::width;
    left_ = p.length - at_.first;
    const int end = at_.first + smaller(left_, int{Tokens::width});
    const Sequence sequence = p.around(row_, at_.first, end + most_history);
    opens_ = sequence.begin == at_.first && sequence.slot == no_slot;
    closes_ = sequence.end == end;
    is_plain = !sequence.is_gap && (opens_ || sequence.begin + most_history <= at_.first) &&
               (closes_ || sequence.end >= smaller(end + lookahead, p.length));
  }

  int part;
  int first_channel;
  int channels;
  bool is_plain = false;

  /// The filter of the warp's channel `i`. Whole warps call this.
  [[nodiscard]] TEGULA_DEVICE Taps<Tokens> taps(int i) const {
    const auto spread = [&](const Single::Values& own) {
      const float value = tile::shuffle(own[0], i);
      return Values::generate([&](int /*token*/) { return value; });
    };
    return {{spread(own_taps_.weights[0]), spread(own_taps_.weights[1]), spread(own_taps_.weights[2]),
             spread(own_taps_.weights[3])},
            spread(own_taps_.bias)};
  }

  // These take a tensor by channel.
  TEGULA_DEVICE void prefetch(const View<3>& view, int i) const {
    if (is_plain && i < channels) at_.prefetch(view, row_, first_channel + i);
  }
  [[nodiscard]] TEGULA_DEVICE Values own(const View<3>& view, int i) const { return read(view, i, 0, false); }
  [[nodiscard]] TEGULA_DEVICE Values before(const View<3>& view, int i) const { return read(view, i, -1, opens_); }
  [[nodiscard]] TEGULA_DEVICE Values after(const View<3>& view, int i) const { return read(view, i, 1, closes_); }
  TEGULA_DEVICE void store(const View<3>& view, int i, const Values& values) const {
    if (is_ragged && left_ < Tokens::width) {
      at_.store_first(left_, view, values, row_, first_channel + i);
    } else {
      at_.store(view, values, row_, first_channel + i);
    }
  }

  /// Calls `visit(walk, part)` if the run is there but not plain.
  template <class Visit>
  TEGULA_DEVICE void walk(const Problem& p, int i, Visit visit) const {
    if (is_plain || row_ >= p.batch) return;
    const int begin = row_ * p.length + at_.first;
    visit(Walk<Single>(p, {first_channel + i}), Part{begin, begin + smaller(left_, int{Tokens::width})});
  }

  /// The run that starts `offset` tokens into the first of two.
  TEGULA_DEVICE static Values between(const Values& early, const Values& late, int offset) {
    return Values::generate(
        [&](int i) { return (i + offset < Tokens::width ? early : late)[(i + offset) % Tokens::width]; });
  }

  /// What each token of `late` has before it.
  TEGULA_DEVICE static History<Values> history(const Values& early, const Values& late) {
    History<Values> inputs;
    TEGULA_UNROLL
    for (int k = 0; k < most_history; ++k) inputs.values[k] = between(early, late, Tokens::width - most_history + k);
    return inputs;
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Values read(const View<3>& view, int i, int distance, bool is_outside) const {
    const Tokens at{at_.first + distance * Tokens::width};
    const int count = left_ - distance * Tokens::width;
    typename Tokens::Raw raw{};
    if (is_ragged && !is_outside && count < Tokens::width) {
      raw = at.fetch_first(count, view, row_, first_channel + i);
    } else if (!is_outside) {
      raw = at.fetch(view, row_, first_channel + i);
    }
    return Tokens::widen(raw);
  }

  int row_ = 0;
  int left_ = 0;  ///< Tokens from the run's first to the row's end.
  Tokens at_{};
  bool opens_ = false;
  bool closes_ = false;
  Taps<Single> own_taps_;  ///< Lane i has those of channel i.
};

template <class Tokens>
struct ForwardRuns {
  static constexpr int threads = Run<Tokens>::threads;
  static constexpr int blocks_per_multiprocessor = 8;

  Problem p;
  int warp_channels;
  View<3> x = by_channel(p.x);
  View<3> out = by_channel(p.out);

  TEGULA_DEVICE void operator()() const {
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    const Run<Tokens> run(p, warp_channels, 0);
    TEGULA_NO_UNROLL
    for (int i = 0; i < run.channels; ++i) {
      const auto taps = run.taps(i);
      if (!run.is_plain) continue;
      run.prefetch(x, i + 1);
      const auto own = run.own(x, i);
      run.store(out, i, taps.output(run.history(run.before(x, i), own), own, p.silu));
    }
    TEGULA_NO_UNROLL
    for (int i = 0; i < run.channels && !run.is_plain; ++i) {
      run.walk(p, i, [&](const auto& walk, Part part) { walk.forward(p, part); });
    }
  }
};

template <class Tokens>
struct BackwardRuns {
  static constexpr int threads = Run<Tokens>::threads;
  static constexpr int blocks_per_multiprocessor = Run<Tokens>::is_ragged ? 4 : 5;
  using Values = Run<Tokens>::Values;
  using Totals = gpu::Floats<1>[most_width + 1];

  BackwardProblem p;
  int warp_channels;
  PartialSums sums;
  View<3> x = by_channel(p.x);
  View<3> dout = by_channel(p.out);
  View<3> dx = by_channel(p.dx);

  TEGULA_DEVICE void operator()() const {
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    const Run<Tokens> run(p, warp_channels, most_history);
    Totals kept = {};  // Lane i keeps those of channel i.
    TEGULA_NO_UNROLL
    for (int i = 0; i < run.channels; ++i) {
      run.prefetch(x, i + 1);
      run.prefetch(dout, i + 1);
      const auto taps = run.taps(i);
      Totals totals = {};
      if (run.is_plain) differentiate(run, taps, i, totals);
      run.walk(p, i, [&](const auto& walk, Part part) { walk.backward(p, part, totals); });
      TEGULA_UNROLL
      for (int k = 0; k <= most_width; ++k) {
        const float total = tile::reduce_lanes(totals[k][0], tile::Sum{});
        if (tile::lane_index() == i) kept[k] = {total};
      }
    }
    if (tile::lane_index() < run.channels) {
      store_totals(sums, run.part, gpu::Channels<void>{run.first_channel + tile::lane_index()}, kept);
    }
  }

 private:
  // An input's gradient needs those of the next three sums, which the next lane works out too.
  TEGULA_DEVICE void differentiate(const Run<Tokens>& run, const Taps<Tokens>& taps, int i, Totals& totals) const {
    const Values before = run.before(x, i);
    const Values own = run.own(x, i);
    const Values after = run.after(x, i);
    const Values own_dout = run.own(dout, i);
    const Values later_dout = run.after(dout, i);
    const History<Values> inputs = run.history(before, own);
    const Values dsum = taps.dsum(inputs, own, own_dout, p.silu);
    const Values later = taps.dsum(run.history(own, after), after, later_dout, p.silu);
    const History<Values> dsums{{dsum, run.between(dsum, later, 1), run.between(dsum, later, 2)}};
    run.store(dx, i, taps.dx(dsums, run.between(dsum, later, most_history)));

    TEGULA_UNROLL
    for (int t = 0; t < Tokens::width; ++t) {
      const auto& [oldest, older, old] = inputs.values;
      add_terms(totals, {{{oldest[t]}, {older[t]}, {old[t]}}}, {own[t]}, {dsum[t]});
    }
  }
};

}  // namespace tegula::conv
