// The score group's work on one piece once it has the scores: masks, the softmax, and each row's statistics.
#pragma once

#include "mla/masks.h"
#include "mla/sm90/rows.h"

namespace tegula::mla::sm90 {

/// A broken request gets keys without end, so that no mask hides its NaN.
TEGULA_DEVICE Request for_masks(Request request) {
  if (request.broken) request.length = INT32_MAX;
  return request;
}

/// The compiler cannot fuse this with a subtraction that follows, so a score has the same bits wherever it is used.
TEGULA_DEVICE float rounded_product(float a, float b) { return fmaf(a, b, 0); }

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
        uniform(problem_.sparse ? INT32_MAX
                                : problem_.unmasked_keys(for_masks(record.request)) / tile_keys - record.first_tile);
    fill(sums_, 0);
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
      Loop::masks().store(row, row < piece.rows ? visible_keys<uint64_t, tile_keys>(problem_, for_masks(piece.request),
                                                                                    query, first_key)
                                                : 0);
    sync_group(score_group);
  }

  /// Whether every row sees every key of a step that has landed.
  [[nodiscard]] TEGULA_DEVICE bool sees_all(int tile, Cursor step) const {
    return problem_.sparse ? load_shared<uint64_t>(Loop::present(step)) == ~uint64_t{0} : !is_masked(tile);
  }

  /// Turns base-2 scores, which include the logarithms of the units, into weights in `target`, and leaves the step's
  /// factors in shared memory. Unless the loop is wide, a barrier of the group comes before it writes.
  template <class Target, class Units = NoUnits>
  TEGULA_DEVICE void weigh(Target target, Scores& scores, int tile, Cursor step, bool sees_all,
                           const Units& units = {}) {
    if (!Loop::wide) bases_ = row_values(Loop::bases());
    if (!sees_all) mask(scores, step);
    const PerQuery tops = largest([&](Row row, Column column) { return scores(row, column); });
    if (tracks_tops()) {
      const PerQuery own = std::same_as<Units, NoUnits>
                               ? tops
                               : largest([&](Row row, Column column) { return scores(row, column) - units.log2(row); });
      for_each(tops_, [&](auto row, float& top) { top = fmaxf(top, own[row]); });
    }
    const bool raises = tile == 0 || must_raise(tops, bases_);
    tell_moved(step, raises && tile > 0);
    if (raises) {
      raise(tops, tile == 0, step);
      bases_ = row_values(Loop::bases());
    }
    const auto score = [&](Row row, Column column) { return scores(row, column); };
    if constexpr (Loop::wide) {
      PerQuery sums = {};  // In the order of `try_to_weigh`, for the same bits.
      write_weights(target, score, sums, units);
      for_each(sums_, [&](Row row, float& sum) { sum += sums[row]; });
    } else {
      write_weights(target, score, sums_, units);
    }
  }

  /// A wide loop's quicker `weigh`, for a positive scale and a later step without masks: it assumes that the bases
  /// hold. Returns false if a base must move, and then `weigh` has to follow.
  template <class Target>
  TEGULA_DEVICE bool try_to_weigh(Target target, const Scores& products, float scale, Cursor step) {
    const auto score = [&](Row row, Column column) { return rounded_product(products(row, column), scale); };
    if (tracks_tops()) {
      const PerQuery tops = largest([&](Row row, Column column) { return products(row, column); });
      for_each(tops_, [&](Row row, float& top) { top = fmaxf(top, tops[row] * scale); });
    }
    tell_moved(step, false);
    PerQuery sums = {};
    write_weights(target, score, sums, NoUnits{});
    // A small sum proves that no weight is large. NaN fails too.
    if (ballot(!(sums.values[0] + sums.values[1] < float{1 << (slack - 1)})) != 0) return false;
    for_each(sums_, [&](Row row, float& sum) { sum += sums[row]; });
    return true;
  }

  /// This lane's part of an array with a value for each row.
  [[nodiscard]] TEGULA_DEVICE PerQuery row_values(SharedArray<float> array) const {
    PerQuery values;
    load(values, Loop::wide ? array : array.from(first_row_ - first_row()));
    return values;
  }

  /// Writes each row's statistics and normalizer, or its header.
  TEGULA_DEVICE void end(float value_scale) {
    Loop::publish(sums_, Sum{}, loader_group);
    if (tracks_tops()) {
      Loop::find_largest(tops_, score_group, [&](int row, float top) { store_shared(Loop::masks().at(row), top); });
    }
    Loop::placed().wait(piece_);
    sync_group(score_group);

    const int row = afresh(group_thread());
    const bool exists = row < Loop::piece(piece_).rows;
    Ending ending = {};
    Softmax softmax;
    if (exists) {
      ending = load_record<Ending>(Loop::ending(piece_, row));
      softmax = {Loop::bases().load(row), Loop::collect(row, Sum{}, loader_group)};
      store_shared(Loop::ending(piece_, row, offsetof(Ending, normalizer)),
                   softmax.normalizer(ending.sink) * value_scale);
      if (tracks_tops()) write_top(ending.slot, softmax, row);
    }
    Loop::ended()[piece_].arrive_warp();
    if (exists && ending.slot >= 0) split_.partials.headers[ending.slot].softmax = softmax;
    if (ending.lse != nullptr) *ending.lse = softmax.log_sum(problem_.empty_lse);
    sync_warp();  // Otherwise the compiler doubts that the lanes meet again, and gives up its uniform registers.
  }

 private:
  [[nodiscard]] TEGULA_DEVICE bool tracks_tops() const { return Loop::can_track_tops && problem_.max_scores; }

  template <class Target, class Score, class Units>
  TEGULA_DEVICE void write_weights(Target target, Score score, PerQuery& sums, const Units& units) const {
    Operand<typename Target::Element, Scores::rows, Scores::columns, warpgroup_warps> weights;
    generate(weights, [&](Row row, Column column) {
      const auto query = Loop::query_of(row, column);
      const float weight = power_of_two(score(row, column) - bases_[query]);
      sums[query] += weight * units.inverse(row);
      return weight;
    });
    store(target, weights);
  }

  TEGULA_DEVICE void mask(Scores& scores, Cursor step) {
    const uint64_t present = problem_.sparse ? load_shared<uint64_t>(Loop::present(step)) : 0;
    for_each(sums_, [&](auto row, float) {
      const uint64_t seen = problem_.sparse ? present : Loop::masks().load(row);
      Loop::for_each_element(scores, [&](auto own, int key, float& score) {
        if (own.slot == row.slot && (seen >> key & 1) == 0) score = -infinity;
      });
    });
  }

  TEGULA_DEVICE static int first_row() { return Loop::query_of(Scores::Rows::at(0), Scores::Columns::at(0)); }

  /// Of this lane's scores in each row.
  template <class Score>
  TEGULA_DEVICE static PerQuery largest(Score score) {
    PerQuery tops;
    Scores::for_each([&](Row row, Column column) {
      float& top = tops[Loop::query_of(row, column)];
      top = (Loop::wide ? column.slot : row.slot) == 0 ? score(row, column) : fmaxf(top, score(row, column));
    });
    return tops;
  }

  /// Spares most steps the search for each row's maximum. Where it says no, the search would not have moved a base, so
  /// a row's bits do not depend on its neighbours.
  [[nodiscard]] TEGULA_DEVICE static bool must_raise(PerQuery tops, const PerQuery& bases) {
    int excess = 0;  // As integers, three floats can be compared at once.
    for_each(tops, [&](auto row, float top) { excess = larger(excess, std::bit_cast<int>(top - bases[row])); });
    const bool over = excess >= std::bit_cast<int>(float{slack});
    return Loop::wide ? ballot(over) != 0 : any_in_group(score_group, over);
  }

  TEGULA_DEVICE void tell_moved(Cursor step, bool moved) const {
    if (elect_lane()) store_shared(Loop::moved(step, warp_), static_cast<uint8_t>(moved));
  }

  /// The first step has no sums to rescale.
  TEGULA_DEVICE void raise(const PerQuery& tops, bool first, Cursor step) {
    Loop::find_largest(tops, score_group, [&](int row, float top) {
      Softmax softmax;
      if (!first) softmax.base = Loop::bases().load(row);
      Loop::factors(step).store(row, softmax.raise(top, slack));
      Loop::bases().store(row, softmax.base);
    });
    if (!first) for_each(sums_, [&](int row, float& sum) { sum *= Loop::factors(step).load(row); });
  }

  TEGULA_DEVICE void write_top(int slot, const Softmax& softmax, int row) const {
    const auto top = load_shared<float>(Loop::masks().at(row));
    if (slot >= 0) {
      split_.partials.tops[slot] = top;
    } else {
      const auto [request, query, head] = split_.place(Loop::piece(piece_), row);
      problem_.write_max_score(softmax.rebased(top), request, query, head);
    }
  }

  const Split& split_;
  const Problem& problem_;
  Cursor piece_;
  int warp_ = uniform(group_thread() / warp_size);
  int first_row_ = afresh(first_row());  ///< Held, as reading the thread's index again can take 100 clocks.
  int first_masked_;
  PerQuery bases_ = {};  ///< Only a wide loop holds them from step to step.
  PerQuery sums_;        ///< Each lane's part.
  PerQuery tops_;        ///< Each lane's largest scores, for `max_scores`.
};

}  // namespace tegula::mla::sm90
