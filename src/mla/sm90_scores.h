// The score group of the Hopper kernel: products of queries and keys, masks, and the softmax.
#pragma once

#include "mla/sm90_layout.h"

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

template <class Loop>
class Scorer {
  using T = typename Loop::T;
  using Scores = typename Loop::Scores;
  using PerQuery = typename Loop::PerQuery;

  /// Weights may reach 2^10, which float16 holds, so that the sums seldom need rescaling.
  static constexpr int slack = 10;

 public:
  TEGULA_DEVICE explicit Scorer(const Split& split)
      : split_(split),
        problem_(split.problem),
        odd_pages_(uniform(problem_.pages.entries > 1 ? problem_.pages.size % warp_keys : 0) != 0) {}

  TEGULA_DEVICE void run() {
    for (;; at_.next_piece()) {
      Loop::opened().wait(at_.piece);
      const Piece piece = current_piece();
      const int tiles = uniform(piece.tiles);
      if (tiles == 0) return;
      run_piece(tiles, uniform(problem_.unmasked_keys(piece.request) / tile_keys - piece.first_tile));
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Piece current_piece() const { return load_record<Piece>(Loop::piece(at_.piece)); }

  TEGULA_DEVICE void run_piece(int tiles, int first_masked_tile) {
    if constexpr (Loop::wide) Loop::landed(left).wait(at_.left);
    auto latent_queries = hold(Loop::latent(own_rows(Loop::left_queries(at_, Loop::wide))));
    auto rope_queries = hold(Loop::rope(own_rows(Loop::left_queries(at_, Loop::wide))));
    if constexpr (Loop::wide) {
      Loop::weighed(left)[at_.left].arrive_warp();
      at_.next_left(Loop::wide);
    }

    Softmax rows[Loop::query_slots];
    bool left_landed = false;
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      const bool masked = tile >= first_masked_tile;
      if (masked) write_masks(tile);
      if (!left_landed) Loop::landed(left).wait(at_.left);

      if (tile == 0 || masked || odd_pages_) fence_shared_for_async();  // Rows may have been gathered, not by TMA.
      Scores scores;
      start_scores(scores, latent_queries, rope_queries);

      // A wide loop gives the left value group the step before only now, so that its product runs during the softmax.
      if (Loop::wide && tile > 0) Loop::weighed(left)[before(at_.left, max_left_stages)].arrive_warp();
      const Position step = at_;
      at_.next_left(Loop::wide);
      at_.next_right();
      wait_products(scores);
      if constexpr (Loop::wide) {
        sync_group(score_group);                             // The weights will overwrite the RoPE part.
        left_landed = Loop::landed(left).is_over(at_.left);  // The answer arrives during the softmax.
      }

      for_each(scores, [&](Row, Column, float& score) { score *= problem_.log2_scale; });
      if (masked) mask(scores);
      weigh(scores, rows, step.left, tile > 0);
      Loop::weighed(right)[step.right].arrive_warp();
      if (!Loop::wide || tile + 1 == tiles) Loop::weighed(left)[step.left].arrive_warp();
    }
    end_rows(rows);
  }

  template <class Latent, class Rope>
  TEGULA_DEVICE void start_scores(Scores& scores, Latent& latent_queries, Rope& rope_queries) const {
    multiply(scores, latent_queries, Loop::latent(Loop::left_stage(at_.left)), false);
    const bool right_landed = Loop::landed(right).is_over(at_.right);
    multiply(scores, rope_queries, Loop::rope(Loop::left_stage(at_.left)), true);
    if (!right_landed) Loop::landed(right).wait(at_.right);
    multiply(scores, own_rows(Loop::right_queries()), Loop::right_stage(at_.right), true);
    commit_products();
  }

  template <class Tile>
  [[nodiscard]] TEGULA_DEVICE auto own_rows(Tile queries) const {
    return queries.template part<Loop::rows, Tile::columns>(Loop::first_query_row(at_, Loop::wide), 0);
  }

  /// Part of the queries' left side: in registers, or where it lies.
  template <class Tile>
  TEGULA_DEVICE static auto hold(Tile queries) {
    if constexpr (Loop::wide) {
      Operand<T, wide_rows, Tile::columns, warpgroup_warps> held;
      load(held, queries);
      return held;
    } else {
      return queries;
    }
  }

  template <class Queries, class Keys>
  TEGULA_DEVICE static void multiply(Scores& scores, Queries&& queries, Keys keys, bool add) {
    if constexpr (Loop::wide) {
      start_product(scores, queries, transposed(keys), add);
    } else {
      start_product(scores, keys, transposed(queries), add);
    }
  }

  TEGULA_DEVICE void write_masks(int tile) const {
    sync_group(score_group);  // Those of the step before have been read.
    const Piece piece = current_piece();
    const int row = group_thread();
    const int query = problem_.by_group.quotient(piece.first_row + row);
    const int first_key = (piece.first_tile + tile) * tile_keys;
    if (row < Loop::rows)
      Loop::masks().store(row, row < piece.rows ? visible_keys(problem_, piece.request, query, first_key) : 0);
    sync_group(score_group);
  }

  TEGULA_DEVICE static void mask(Scores& scores) {
    uint64_t visible[Loop::query_slots];
    PerQuery each;
    for_each(each, [&](auto row, float&) { visible[row.slot] = Loop::masks().load(row); });
    Loop::for_each_element(scores, [&](auto row, int key, float& score) {
      if ((visible[row.slot] >> key & 1) == 0) score = -infinity;
    });
  }

  /// Leaves the step's weights and factors in shared memory.
  ///
  /// A wide loop first tries the bases that it has, which spares it the search for each row's maximum. Where that
  /// holds, the search would not have moved them, so a row's bits do not depend on its neighbours.
  TEGULA_DEVICE void weigh(const Scores& scores, Softmax (&rows)[Loop::query_slots], Cursor step,
                           bool has_bases) const {
    PerQuery factors;
    PerQuery sums;
    fill(factors, 1);
    TEGULA_NO_UNROLL
    for (bool trying = Loop::wide && has_bases;; trying = false) {
      if (!trying) raise(factors, scores, rows, step);
      fill(sums, 0);
      Operand<T, Scores::rows, Scores::columns, warpgroup_warps> weights;
      generate(weights, [&](Row row, Column column) {
        const auto query = Loop::query_of(row, column);
        const float weight = power_of_two(scores(row, column) - rows[query.slot].base);
        sums[query] += weight;
        return weight;
      });
      store(Loop::weights(step), weights);
      bool fits = true;
      for_each(sums, [&](auto, float sum) { fits &= sum < 1 << (slack - 1); });
      if (!trying || ballot(!fits) == 0) break;
    }
    for_each(sums, [&](auto row, float sum) {
      rows[row.slot].sum += sum;
      if (Loop::speaks_for_rows()) Loop::factors(step).store(row, factors[row]);
    });
  }

  TEGULA_DEVICE static void raise(PerQuery& factors, const Scores& scores, Softmax (&rows)[Loop::query_slots],
                                  Cursor step) {
    PerQuery top;
    fill(top, -infinity);
    scores.for_each([&](Row row, Column column) {
      float& own = top[Loop::query_of(row, column)];
      own = fmaxf(own, scores(row, column));
    });
    Loop::reduce(top, Max{}, score_group, step.stage);
    for_each(top, [&](auto row, float value) { factors[row] = rows[row.slot].raise(value, slack); });
  }

  /// Writes each row's lse and normalizer, or its header.
  TEGULA_DEVICE void end_rows(const Softmax (&rows)[Loop::query_slots]) const {
    const auto field = [&](int row) { return Loop::ending(at_.piece, row, offsetof(Ending, softmax)); };
    PerQuery sums;
    for_each(sums, [&](auto row, float& sum) { sum = rows[row.slot].sum; });
    Loop::reduce(sums, Sum{}, score_group, max_left_stages + score_group);
    Loop::placed().wait(at_.piece);
    if (Loop::speaks_for_rows()) {
      for_each(sums, [&](auto row, float sum) { store_shared(field(row), Softmax{rows[row.slot].base, sum}); });
    }
    sync_group(score_group);

    const int row = group_thread();
    const bool exists = row < current_piece().rows;
    const Ending ending = exists ? load_record<Ending>(Loop::ending(at_.piece, row)) : Ending{};
    if (exists) store_shared(field(row), ending.softmax.normalizer(ending.sink));
    Loop::ended()[at_.piece].arrive_warp();
    if (exists && ending.slot >= 0) split_.partials.headers[ending.slot].softmax = ending.softmax;
    if (ending.lse != nullptr) *ending.lse = ending.softmax.log_sum(problem_.empty_lse);
  }

  const Split& split_;
  const Problem& problem_;

  bool odd_pages_;

  Position at_;
};

}  // namespace tegula::mla::sm90
