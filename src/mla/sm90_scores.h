// The score group of the Hopper kernel: products of queries and keys, masks, and the softmax.
#pragma once

#include "mla/sm90_layout.h"

namespace tegula::mla::sm90 {

/// Bit i says whether a query sees key `first_key + i`.
TEGULA_DEVICE uint64_t visible_keys(const Problem& problem, const Request& request, int query, int first_key) {
  const int count = std::clamp(problem.key_limit(request, query) - first_key, 0, int{tile_keys});
  uint64_t bits = count == tile_keys ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  TEGULA_NO_UNROLL
  for (int i = std::max(problem.unmasked_keys(request) - first_key, 0); problem.mask && i < count; ++i) {
    if (!problem.sees(request, query, first_key + i)) bits ^= uint64_t{1} << i;
  }
  return bits;
}

template <class Loop>
class Scorer {
  using T = typename Loop::T;
  using Scores = typename Loop::Scores;
  using PerQuery = typename Loop::PerQuery;

  /// Weights may reach 2^8, which float16 holds, so that the sums seldom need rescaling.
  static constexpr float slack = 8;

 public:
  /// With `staggered`, the left value group gets a step's weights only once the next step's product is nearly done. The
  /// tensor cores then work on the values while this group works on the softmax.
  TEGULA_DEVICE Scorer(const Split& split, bool staggered)
      : split_(split),
        problem_(split.problem),
        staggered_(Loop::wide && staggered),
        odd_pages_(problem_.pages.entries > 1 && problem_.pages.size % warp_keys != 0) {}

  TEGULA_DEVICE void run() {
    for (;; at_.next_piece()) {
      Loop::landed(left).wait(at_.left);
      const Piece piece = current_piece();
      const int tiles = uniform(piece.tiles);
      if (tiles == 0) return Loop::weighed(left)[at_.left].arrive_warp();
      run_piece(tiles, uniform(problem_.unmasked_keys(piece.request) / tile_keys - piece.first_tile));
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Piece current_piece() const { return load_record<Piece>(Loop::piece(at_.piece)); }

  TEGULA_DEVICE void run_piece(int tiles, int first_masked_tile) {
    auto latent_queries = hold(Loop::latent(Loop::left_queries(at_)));
    auto rope_queries = hold(Loop::rope(Loop::left_queries(at_)));
    if constexpr (Loop::wide) {
      Loop::weighed(left)[at_.left].arrive_warp();
      at_.next_left();
    }

    Softmax rows[Loop::query_slots];
    int withheld = -1;  // The left stage whose weights are yet to be handed over.
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      const bool masked = tile >= first_masked_tile;
      if (masked) write_masks(tile);
      const auto left_keys = uniform_tile(Loop::left_stage(at_.left));
      const auto right_keys = uniform_tile(Loop::right_stage(at_.right));
      const auto right_queries = uniform_tile(Loop::right_queries(at_));
      Scores scores;
      Loop::landed(left).wait(at_.left);
      if (tile == 0 || masked || odd_pages_) fence_shared_for_async();  // Rows may have been gathered, not by TMA.
      multiply(scores, latent_queries, Loop::latent(left_keys), false);
      multiply(scores, rope_queries, Loop::rope(left_keys), true);
      Loop::landed(right).wait(at_.right);
      multiply(scores, right_queries, right_keys, true);
      commit_products();
      if (Loop::wide && withheld >= 0) Loop::weighed(left)[{withheld}].arrive_warp();
      wait_products(scores);

      for_each(scores, [&](Row, Column, float& score) { score *= problem_.log2_scale; });
      if (masked) mask(scores);
      weigh(scores, rows);
      Loop::weighed(right)[at_.right].arrive_warp();
      withheld = staggered_ && tile + 1 < tiles ? at_.left.stage : -1;
      if (withheld < 0) Loop::weighed(left)[at_.left].arrive_warp();
      at_.next_left();
      at_.next_right();
    }
    end_rows(rows);
  }

  /// Part of the queries' left side: in registers, or where it lies.
  template <class Tile>
  TEGULA_DEVICE static auto hold(Tile queries) {
    if constexpr (Loop::wide) {
      Operand<T, wide_rows, Tile::columns, warpgroup_warps> held;
      load(held, queries);
      return held;
    } else {
      return uniform_tile(queries);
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

  /// The barrier in `weigh` keeps this from overtaking the readers of the step before.
  TEGULA_DEVICE void write_masks(int tile) const {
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
  TEGULA_DEVICE void weigh(Scores& scores, Softmax (&rows)[Loop::query_slots]) const {
    PerQuery top;
    Loop::for_each_element(
        scores, [&](auto row, auto key, float score) { top[row] = key.slot == 0 ? score : fmaxf(top[row], score); });
    Loop::reduce(top, Max{}, score_group, at_.left.stage);
    for_each(top, [&](auto row, float value) {
      const float factor = rows[row.slot].raise(value, slack);
      if (Loop::speaks_for_rows()) Loop::factors(at_.left).store(row, factor);
    });
    Loop::for_each_element(scores, [&](auto row, auto, float& score) { score = rows[row.slot].add(score); });

    Operand<T, Scores::rows, Scores::columns, warpgroup_warps> weights;
    convert(weights, scores);
    if constexpr (Loop::wide) sync_group(score_group);  // Every warp has read the RoPE part that is overwritten.
    store(Loop::weights(at_.left), weights);
    fence_shared_for_async();
  }

  /// Writes each row's lse or header, and tells the value groups where its values go.
  TEGULA_DEVICE void end_rows(const Softmax (&rows)[Loop::query_slots]) const {
    const SharedArray<Ending> endings = Loop::endings(at_.piece);
    PerQuery sums;
    for_each(sums, [&](auto row, float& sum) { sum = rows[row.slot].sum; });
    Loop::reduce(sums, Sum{}, score_group, Loop::left_stages + score_group);
    if (Loop::speaks_for_rows()) {
      for_each(sums, [&](auto row, float sum) { store_shared(endings.at(row), Softmax{rows[row.slot].base, sum}); });
    }
    sync_group(score_group);

    const Piece piece = current_piece();
    const int row = group_thread();
    if (row < piece.rows) {
      const auto softmax = load_shared<Softmax>(endings.at(row));
      const Place place = split_.place(piece, row);
      const int slot = split_.close_row(piece, row, place, softmax);
      Ending ending{problem_.out.at<T>(place.request, place.query, place.head), softmax.normalizer(), slot};
      if (slot < 0) ending.normalizer = problem_.finish_row(softmax, place.request, place.query, place.head);
      if (slot >= split_.partials.rows) ending.target = split_.partials.values(slot);
      endings.store(row, ending);
    }
    Loop::ended()[at_.piece].arrive_warp();
  }

  const Split& split_;
  const Problem& problem_;
  bool staggered_;
  bool odd_pages_;
  typename Loop::Position at_;
};

}  // namespace tegula::mla::sm90
