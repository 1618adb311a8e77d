// The score group's work on one piece once it has the scores: masks, the softmax, and each row's statistics.
#pragma once

#include "mla/sm90/rows.h"

namespace tegula::mla::sm90 {

/// Bit i says whether a query sees key `first_key + i`.
TEGULA_DEVICE uint64_t visible_keys(const Problem& problem, const Request& request, int query, int first_key) {
  const int count = within(problem.key_limit(request, query) - first_key, 0, tile_keys);
  uint64_t bits = count == tile_keys ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  TEGULA_NO_UNROLL
  for (int i = larger(problem.unmasked_keys(request) - first_key, 0); problem.mask && i < count; ++i) {
    if (!problem.sees(request, query, first_key + i)) bits ^= uint64_t{1} << i;
  }
  return bits;
}

/// The values of each key are divided by a power of two, its unit, and its weight is multiplied by it.
struct NoUnits {
  TEGULA_DEVICE static float log2(Row /*key*/) { return 0; }
  TEGULA_DEVICE static float inverse(Row /*key*/) { return 1; }
};

template <class Loop>
class Weigher {
  using Scores = typename Loop::Scores;
  using PerQuery = typename Loop::PerQuery;

  /// Weights may reach 2^10, which float16 holds, so that the sums seldom need rescaling.
  static constexpr int slack = 10;

 public:
  TEGULA_DEVICE Weigher(const Split& split, Cursor piece) : split_(split), problem_(split.problem), piece_(piece) {
    const Piece record = Loop::piece(piece);
    first_masked_ =
        uniform(problem_.sparse ? INT32_MAX : problem_.unmasked_keys(record.request) / tile_keys - record.first_tile);
    fill(tops_, -infinity);
  }

  /// Whether a tile reaches past what every row sees.
  [[nodiscard]] TEGULA_DEVICE bool is_masked(int tile) const { return tile >= first_masked_; }

  /// Comes before `weigh`, while the group would wait for the keys.
  TEGULA_DEVICE void write_masks(int tile) const {
    if (!is_masked(tile)) return;
    sync_group(score_group);  // Those of the step before have been read.
    const Piece piece = Loop::piece(piece_);
    const int row = group_thread();
    const int query = problem_.by_group.quotient(piece.first_row + row);
    const int first_key = (piece.first_tile + tile) * tile_keys;
    if (row < Loop::rows)
      Loop::masks().store(row, row < piece.rows ? visible_keys(problem_, piece.request, query, first_key) : 0);
    sync_group(score_group);
  }

  /// Turns base-2 scores, which include the logarithms of the units, into weights, and leaves the step's factors in
  /// shared memory. Unless the loop is wide, this is a barrier of the group.
  template <class Weights, class Units = NoUnits>
  TEGULA_DEVICE void weigh(Weights& weights, Scores& scores, int tile, Cursor step, const Units& units = {}) {
    mask(scores, tile, step);
    if (tracks_tops()) {
      scores.for_each([&](Row row, Column column) {
        float& top = tops_[Loop::query_of(row, column)];
        top = fmaxf(top, scores(row, column) - units.log2(row));
      });
    }
    if (must_raise(scores, tile == 0, step)) raise(scores, step);
    generate(weights, [&](Row row, Column column) {
      Softmax& softmax = rows_[Loop::query_of(row, column).slot];
      const float weight = power_of_two(scores(row, column) - softmax.base);
      softmax.sum += weight * units.inverse(row);
      return weight;
    });
  }

  /// Writes each row's statistics and normalizer, or its header.
  TEGULA_DEVICE void end(float value_scale) {
    const auto field = [&](int row) { return Loop::ending(piece_, row, offsetof(Ending, softmax)); };
    PerQuery sums;
    for_each(sums, [&](auto row, float& sum) { sum = rows_[row.slot].sum; });
    Loop::reduce(sums, Sum{}, score_group, loader_group);
    if (tracks_tops()) Loop::reduce(tops_, Max{}, score_group, score_group);
    Loop::placed().wait(piece_);
    if (Loop::speaks_for_rows()) {
      for_each(sums, [&](auto row, float sum) {
        store_shared(field(row), Softmax{rows_[row.slot].base, sum});
        if (tracks_tops()) store_shared(Loop::masks().at(row), tops_[row]);
      });
    }
    sync_group(score_group);

    const int row = afresh(group_thread());
    const bool exists = row < Loop::piece(piece_).rows;
    const Ending ending = exists ? load_record<Ending>(Loop::ending(piece_, row)) : Ending{};
    if (exists) store_shared(field(row), ending.softmax.normalizer(ending.sink) * value_scale);
    if (exists && tracks_tops()) write_top(ending, row);
    Loop::ended()[piece_].arrive_warp();
    if (exists && ending.slot >= 0) split_.partials.headers[ending.slot].softmax = ending.softmax;
    if (ending.lse != nullptr) *ending.lse = ending.softmax.log_sum(problem_.empty_lse);
  }

 private:
  [[nodiscard]] TEGULA_DEVICE bool tracks_tops() const { return Loop::can_track_tops && problem_.max_scores; }

  TEGULA_DEVICE void mask(Scores& scores, int tile, Cursor step) const {
    const uint64_t present = problem_.sparse ? load_shared<uint64_t>(Loop::present(step)) : ~uint64_t{0};
    if (!is_masked(tile) && present == ~uint64_t{0}) return;
    Loop::for_each_element(scores, [&](int row, int key, float& score) {
      if (((problem_.sparse ? present : Loop::masks().load(row)) >> key & 1) == 0) score = -infinity;
    });
  }

  /// Spares most steps the search for each row's maximum. Where it says no, the search would not have moved a base, so
  /// a row's bits do not depend on its neighbours. The first step has no sums to rescale.
  [[nodiscard]] TEGULA_DEVICE bool must_raise(const Scores& scores, bool first, Cursor step) const {
    bool over = false;
    scores.for_each([&](Row row, Column column) {
      over |= scores(row, column) > rows_[Loop::query_of(row, column).slot].base + slack;
    });
    const bool in_warp = ballot(over) != 0;
    Loop::moved(step).cast(in_warp && !first);
    if (Loop::wide || first) return in_warp || first;
    sync_group(score_group);
    return Loop::moved(step).any();
  }

  TEGULA_DEVICE void raise(const Scores& scores, Cursor step) {
    PerQuery top;
    fill(top, -infinity);
    scores.for_each([&](Row row, Column column) {
      float& own = top[Loop::query_of(row, column)];
      own = fmaxf(own, scores(row, column));
    });
    Loop::reduce(top, Max{}, score_group, score_group);
    for_each(top, [&](auto row, float value) {
      const float factor = rows_[row.slot].raise(value, slack);
      if (Loop::speaks_for_rows()) Loop::factors(step).store(row, factor);
    });
  }

  TEGULA_DEVICE void write_top(const Ending& ending, int row) const {
    const auto top = load_shared<float>(Loop::masks().at(row));
    if (ending.slot >= 0) {
      split_.partials.tops[ending.slot] = top;
    } else {
      const auto [request, query, head] = split_.place(Loop::piece(piece_), row);
      problem_.write_max_score(ending.softmax.rebased(top), request, query, head);
    }
  }

  const Split& split_;
  const Problem& problem_;
  Cursor piece_;
  int first_masked_;
  Softmax rows_[Loop::query_slots];
  PerQuery tops_;  ///< Each lane's largest scores, for `max_scores`.
};

}  // namespace tegula::mla::sm90
