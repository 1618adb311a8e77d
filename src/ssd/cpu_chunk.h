// One chunk of the scan, as matrix products. With w[t][s] the step of token s times the decay from s to t:
//
//   out[t] = (decay up to t) * C[t] @ S + sum over s <= t of (C[t] . B[s]) * w[t][s] * x[s]
//   S      = (decay of the chunk) * S   + sum over s of outer(B[s], w[last][s] * x[s])
//
// Decays are running products, never differences of sums, so a harsh token costs its neighbours no precision. The only
// value ever rounded to bf16 is the copy of S that C multiplies.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "cpu/multiply.h"
#include "ssd/problem.h"

namespace tegula::ssd::inline TEGULA_CPU_LEVEL {

using cpu::Arena;
using cpu::Floats;
using cpu::lanes;
using cpu::Line;
using cpu::Matrix;

constexpr int chunk_tokens = 64;
constexpr int track_channels = 64;

/// Some channels of one head of one row. Tracks do not depend on each other.
struct Track {
  int row;
  int head;
  int first_channel;
  int channels;
};

/// A track's state, as [state, channel], in two parts: 2^log2_decay * base + added. Tokens change only `added`, so they
/// can be scanned before `base` is known.
struct State {
  Matrix<float> base;
  Matrix<float> added;
  double log2_decay = 0;

  State(Arena& arena, const Problem& problem)
      : base(arena, problem.state, std::min(problem.head_dim, track_channels)),
        added(arena, problem.state, std::min(problem.head_dim, track_channels)) {}

  /// Gives a function from a row and a panel to the whole state there.
  [[nodiscard]] auto reader() const {
    return [base = base, added = added, decay = static_cast<float>(std::exp2(log2_decay))](int n, int panel) {
      return decay * base(n, panel) + added(n, panel);
    };
  }

  void copy_to(Matrix<float> target) const {
    const auto whole = reader();
    for (int panel = 0; panel < target.panels; ++panel) {
      for (int n = 0; n < target.rows; ++n) target(n, panel) = whole(n, panel);
    }
  }

  /// Makes `base` the whole state.
  void restart() {
    added.clear();
    log2_decay = 0;
  }
};

/// One thread's scratch memory, and the steps that use it.
template <class Word>
class Chunk {
 public:
  Chunk(Arena& arena, const Problem& problem)
      : p_(problem),
        width_(std::min(problem.head_dim, track_channels)),
        depth_(cpu::words_for<Word>(problem.state)),
        b_(arena, chunk_tokens, problem.state),
        c_(arena, chunk_tokens, depth_),
        b_words_(arena, chunk_tokens, depth_),
        b_columns_(arena, depth_, chunk_tokens),
        scores_(arena, chunk_tokens, chunk_tokens),
        mixer_(arena, chunk_tokens, chunk_tokens),
        x_(arena, chunk_tokens, width_),
        y_(arena, chunk_tokens, width_),
        state_words_(arena, depth_, width_),
        state_(arena, problem.state, width_),
        state_rows_(arena, width_, problem.state) {}

  /// Loads what all the tracks of a group share. Without `writes_output`, `scan` only advances states.
  void start(int row, int group, int first_token, int tokens, bool writes_output) {
    first_ = first_token;
    tokens_ = tokens;
    writes_output_ = writes_output;
    for (int t = 0; t < tokens; ++t) b_.load_row(t, Line(p_.B, p_.state, row, first_ + t, group));
    if (!writes_output) return;

    for (int t = 0; t < tokens; ++t) {
      b_words_.load_row(t, Line(p_.B, p_.state, row, first_ + t, group));
      c_.load_row(t, Line(p_.C, p_.state, row, first_ + t, group));
    }
    cpu::transpose(b_columns_, b_words_);
    cpu::multiply(c_, b_columns_, {tokens, cpu::panels_for(tokens), depth_},
                  [scores = scores_](int t, int panel, Floats sum) { scores(t, panel) = sum; });
  }

  void scan(const Track& track, State& state) {
    for (int t = 0; t < tokens_; ++t) x_.load_row(t, line(p_.x, track, t));
    prefetch(track);
    const double log2_decay = find_decays(track);
    find_weights();
    if (writes_output_) {
      read_state(state);
      cpu::multiply(mixer_, x_, {.rows = tokens_, .panels = x_.panels, .depth = tokens_, .lower = true},
                    [y = y_](int t, int panel, Floats sum) { y(t, panel) += sum; });
      write_output(track);
    }
    advance(state, log2_decay);
  }

  void load_state(const Track& track, State& state, const Pool& pool, int slot) const {
    if (slot == no_slot) {
      state.base.clear();
    } else {
      for (int c = 0; c < track.channels; ++c) state_rows_.load_row(c, state_line(pool, slot, track, c));
      cpu::transpose(state.base, state_rows_);
    }
    state.restart();
  }

  void store_state(const Track& track, const State& state, const Pool& pool, int slot) const {
    if (slot == no_slot) return;
    state.copy_to(state_);
    cpu::transpose(state_rows_, state_);
    for (int c = 0; c < track.channels; ++c) {
      const Line target = state_line(pool, slot, track, c);
      for (int panel = 0; panel < state_rows_.panels; ++panel) target.store(panel * lanes, state_rows_(c, panel));
    }
  }

 private:
  [[nodiscard]] Line line(const View<4>& view, const Track& track, int t) const {
    return {view, track.channels, track.row, first_ + t, track.head, track.first_channel};
  }

  [[nodiscard]] Line state_line(const Pool& pool, int slot, const Track& track, int channel) const {
    return {pool.states, p_.state, slot, track.head, track.first_channel + channel};
  }

  // What this track's output needs, then what it reads in the next chunk.
  void prefetch(const Track& track) {
    prefetcher_.clear();
    for (int t = 0; t < tokens_ && writes_output_; ++t) {
      prefetcher_.add(line(p_.out, track, t));
      if (p_.z) prefetcher_.add(line(p_.z, track, t));
    }
    const int end = std::min(2 * tokens_, p_.length - first_);
    for (int t = tokens_; t < end; ++t) prefetcher_.add(line(p_.x, track, t));
  }

  // Returns log2 of the whole chunk's decay.
  double find_decays(const Track& track) {
    const float a = p_.A.load(track.head);
    const float bias = p_.dt_bias ? p_.dt_bias.load(track.head) : 0;
    for (int t = 0; t < tokens_; ++t) steps_[t] = p_.dt.load(track.row, first_ + t, track.head) + bias;

    Floats exponents[chunk_tokens / lanes] = {};
    double total = 0;
    for (int t = 0; t < tokens_; ++t) {
      steps_[t] = p_.step_rule(steps_[t]);
      const float exponent = log2_decay(steps_[t], a);
      exponents[t / lanes][t % lanes] = exponent;
      total += exponent;
    }
    for (Floats& exponent : exponents) exponent = cpu::power_of_two(exponent);
    std::memcpy(decays_, exponents, sizeof decays_);
    std::partial_sum(decays_, decays_ + tokens_, reaches_, std::multiplies());
    return total;
  }

  // Walks down each panel of w. Selects, unlike products with 0, drop what the padding of `scores_` holds.
  void find_weights() {
    for (int first = 0; first < tokens_; first += lanes) {
      const cpu::Integers s = cpu::lane_numbers + first;
      Floats weights{};
      for (int t = first; t < tokens_; ++t) {
        weights = s == t ? cpu::broadcast(steps_[t]) : weights * decays_[t];
        if (writes_output_) mixer_(t, first / lanes) = s <= t ? weights * scores_(t, first / lanes) : Floats{};
      }
      std::memcpy(last_weights_ + first, &weights, sizeof weights);
    }
  }

  void read_state(const State& state) {
    const auto whole = state.reader();
    const Matrix<Word> words = state_words_;
    const int size = p_.state;
    for (int panel = 0; panel < words.panels; ++panel) {
      const auto row = [&](int n) { return n < size ? whole(n, panel) : Floats{}; };
      for (int k = 0; k < cpu::words_for<Word>(size); ++k) words(k, panel) = cpu::word_of_rows<Word>(k, row);
    }
    cpu::multiply(c_, state_words_, {tokens_, x_.panels, depth_, &prefetcher_},
                  [y = y_, reaches = reaches_](int t, int panel, Floats sum) { y(t, panel) = reaches[t] * sum; });
  }

  void write_output(const Track& track) const {
    Floats skips[track_channels / lanes] = {};
    for (int panel = 0; p_.D && panel < x_.panels; ++panel) {
      skips[panel] = Line(p_.D, track.channels, track.head, track.first_channel).load(panel * lanes);
    }
    for (int t = 0; t < tokens_; ++t) {
      const Line out = line(p_.out, track, t);
      for (int panel = 0; panel < x_.panels; ++panel) {
        Floats y = y_(t, panel);
        if (p_.D) y += skips[panel] * x_(t, panel);
        if (p_.z) y *= cpu::silu(line(p_.z, track, t).load(panel * lanes));
        out.store(panel * lanes, y);
      }
    }
  }

  void advance(State& state, double log2_decay) {
    for (int panel = 0; panel < x_.panels; ++panel) {
      for (int t = 0; t < tokens_; ++t) x_(t, panel) *= last_weights_[t];
    }
    const auto decay = static_cast<float>(std::exp2(log2_decay));
    cpu::multiply(cpu::Transposed(b_), x_, {p_.state, x_.panels, tokens_, &prefetcher_},
                  [added = state.added, decay](int n, int panel, Floats sum) {
                    added(n, panel) = decay * added(n, panel) + sum;
                  });
    state.log2_decay += log2_decay;
  }

  const Problem& p_;
  int width_;
  int depth_;  ///< The state size, in words.

  int first_ = 0;
  int tokens_ = 0;
  bool writes_output_ = false;

  Matrix<float> b_;           ///< [token, state]
  Matrix<Word> c_;            ///< [token, state]
  Matrix<Word> b_words_;      ///< [token, state]
  Matrix<Word> b_columns_;    ///< [state, token]
  Matrix<float> scores_;      ///< [t, s]: C[t] . B[s]
  Matrix<float> mixer_;       ///< [t, s]: that times w.
  Matrix<float> x_;           ///< [token, channel]
  Matrix<float> y_;           ///< [token, channel]
  Matrix<Word> state_words_;  ///< [state, channel]
  Matrix<float> state_;       ///< [state, channel], on the way to a pool.
  Matrix<float> state_rows_;  ///< [channel, state], as pools have it.

  cpu::Prefetcher prefetcher_;
  float steps_[chunk_tokens] = {};
  float decays_[chunk_tokens] = {};
  float reaches_[chunk_tokens] = {};  ///< The decay from the chunk's start through each token.
  float last_weights_[chunk_tokens] = {};
};

}  // namespace tegula::ssd::inline TEGULA_CPU_LEVEL
