// The softmax of the portable kernel. A few neighbouring threads have a row: they add up the warps' shares of its
// scores, mask them, and leave its weights for all warps.
#pragma once

#include "tegula/tile/kept.h"

#include "mla/gpu_strip.h"
#include "mla/masks.h"

namespace tegula::mla::gpu {

/// A `turn` is the offset of a step's exchange from the first.
template <class T, int Rows>
class RowSoftmax {
  using Share = Exchange<Rows>::Share;
  static constexpr int strip_count = Rows / strip_rows;
  static constexpr unsigned row_threads = block_threads / Rows;
  static constexpr int keys = step_keys / row_threads;

 public:
  /// A thread's part of a step.
  using Run = Vector<float, keys>;

  TEGULA_DEVICE RowSoftmax(Exchange<Rows> first, int warp)
      : own_share_(kept(first.share(warp).at(Scores::Rows::at(0), Scores::Columns::at(0)))),
        shares_(kept(first.share(0).at(row(), own_key()))),
        own_weights_(kept(first.template weights<T>().at(row(), own_key()))),
        own_factor_(kept(first.factors().at(row()))),
        lane_factor_(kept(first.factors().at(lane_index() % Rows))),
        weights_(first.template weights<T>()),
        factors_(first.factors()) {
    TEGULA_UNROLL
    for (int i = 0; i < keys; ++i) scores_[i] = -infinity;
  }

  TEGULA_DEVICE static int row() { return static_cast<int>(thread_index() / row_threads); }
  TEGULA_DEVICE static bool leads() { return own_key() == 0; }

  TEGULA_DEVICE void store_share(int turn, const Scores (&scores)[strip_count]) const {
    constexpr int run = Lanes::column_run;
    const Shared first{(own_share_ + turn).address & ~7U};  // Shows the alignment, without which stores are split.
    TEGULA_UNROLL
    for (int strip = 0; strip < strip_count; ++strip) {
      Scores::for_each<run>([&](Row own_row, Column key) {
        Vector<float, run> values;
        TEGULA_UNROLL
        for (int i = 0; i < run; ++i) values[i] = scores[strip](own_row, Column{key + i, key.slot + i});
        const int down = strip * strip_rows + Lanes::row(0, own_row.slot);
        store_shared(detail::moved<Share>(first, down, Lanes::column(0, key.slot)), values);
      });
    }
  }

  /// Gives the step's base-2 scores.
  TEGULA_DEVICE void add_shares(int turn, float scale) {
    Run shares[warps];
    TEGULA_UNROLL
    for (int warp = 0; warp < warps; ++warp)
      shares[warp] = load_shared<Run>(shares_ + turn + warp * Exchange<Rows>::share_bytes);
    TEGULA_UNROLL
    for (int i = 0; i < keys; ++i) scores_[i] = (shares[0][i] + shares[1][i] + (shares[2][i] + shares[3][i])) * scale;
    factor_ = 1;
  }

  /// `absent` has a bit for each key without an address: a sparse call ignores it, and in a dense one it poisons every
  /// row, unless it lies past the request's end.
  TEGULA_DEVICE void mask(const Problem& problem, const Piece& piece, int first_key, uint32_t absent) {
    const int query = problem.by_group.quotient(piece.first_row + smaller(row(), piece.rows - 1));
    const uint32_t hidden =
        (problem.sparse ? absent : ~visible_keys<uint32_t, step_keys>(problem, piece.request, query, first_key)) >>
        own_key();
    const uint32_t poisoned =
        problem.sparse ? 0 : absent & ~(~0U << smaller(piece.request.length - first_key, step_keys));
    TEGULA_UNROLL
    for (int i = 0; i < keys; ++i) {
      scores_[i] = poisoned != 0 ? not_a_number : (hidden >> i & 1) != 0 ? -infinity : scores_[i];
    }
  }

  /// With some slack, a row's base seldom moves, and its threads need not compare their scores.
  [[nodiscard]] TEGULA_DEVICE bool needs_room(float slack) const { return top() > base_ + slack; }
  TEGULA_DEVICE void make_room(float slack) {
    Softmax raised{.base = base_};
    factor_ = raised.raise(reduce_lanes<row_threads - 1>(top(), Max{}), slack);
    base_ = raised.base;
    TEGULA_UNROLL
    for (float& sum : sums_) sum *= factor_;
  }

  /// Turns the scores into weights. Before the first step, those are zeros.
  TEGULA_DEVICE void weigh(int turn) {
    Run weights;
    TEGULA_UNROLL
    for (int i = 0; i < keys; ++i) {
      weights[i] = power_of_two(scores_[i] - base_);
      sums_[i * strip_count / keys] += weights[i];
    }
    const Shared target = own_weights_ + turn;
    if constexpr (keys == 1) {
      store_shared(target, from_float<T>(weights[0]));
    } else {
      Vector<uint32_t, keys / 2> words;
      TEGULA_UNROLL
      for (int i = 0; i < keys; i += 2) words[i / 2] = pack<T>(weights[i], weights[i + 1]);
      store_shared(target, words);
    }
    if (leads()) store_shared(own_factor_ + turn, factor_);
  }

  /// Multiplies the sums by their rows' factors, unless those are all 1.
  TEGULA_DEVICE void rescale(int turn, Strip<T> (&strips)[strip_count]) const {
    if (ballot(load_shared<float>(lane_factor_ + turn) != 1) == 0) [[likely]]
      return;
    TEGULA_UNROLL
    for (int i = 0; i < strip_count; ++i) {
      RowValues factors;
      load(factors, SharedArray<float>{factors_.base + turn}.from(i * strip_rows));
      strips[i].for_each_sum([&](Row own_row, float& sum) { sum *= factors[own_row]; });
    }
  }

  TEGULA_DEVICE void load_weights(int turn, typename Strip<T>::Block (&weights)[strip_count]) const {
    TEGULA_UNROLL
    for (int i = 0; i < strip_count; ++i) (weights_ + turn).load(weights[i], i * strip_rows, 0);
  }

  /// Over all the row's keys so far.
  [[nodiscard]] TEGULA_DEVICE Softmax whole() const {
    return {base_,
            reduce_lanes<row_threads - 1>(strip_count == 1 ? sums_[0] : sums_[0] + sums_[strip_count - 1], Sum{})};
  }

 private:
  TEGULA_DEVICE static int own_key() { return static_cast<int>(thread_index() % row_threads * keys); }

  [[nodiscard]] TEGULA_DEVICE float top() const {
    float most = scores_[0];
    TEGULA_UNROLL
    for (int i = 1; i < keys; ++i) most = fmaxf(most, scores_[i]);
    return most;
  }

  Run scores_;
  float factor_ = 1;  ///< For what was weighted before them.
  Shared own_share_;
  Shared shares_;
  Shared own_weights_;
  Shared own_factor_;
  Shared lane_factor_;
  KeptTile<SharedTile<T, Rows, step_keys>> weights_;
  SharedArray<float> factors_;
  float base_ = Softmax().base;

  /// Of this thread's keys, in as many parts as would have threads of their own in a block of one strip. So a row's
  /// bits do not depend on the block's height.
  float sums_[strip_count] = {};
};

}  // namespace tegula::mla::gpu
