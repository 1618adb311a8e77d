// The score group for a 16-bit cache: products of queries and keys.
#pragma once

#include "mla/sm90/key_rows.h"
#include "mla/sm90/plain_layout.h"
#include "mla/sm90/weigher.h"

namespace tegula::mla::sm90::plain {

template <class Loop>
class Scorer {
  using T = typename Loop::T;
  using Scores = typename Loop::Scores;

 public:
  TEGULA_DEVICE explicit Scorer(const Split& split) : split_(split), problem_(split.problem) {}

  TEGULA_DEVICE void run() {
    Loop::for_each_piece(piece_, [&](int tiles) { run_piece(tiles); });
  }

 private:
  TEGULA_DEVICE void run_piece(int tiles) {
    Weigher<Loop> weigher(split_, piece_);
    if constexpr (Loop::wide) Loop::landed(left).wait(at_.left);
    auto latent_queries = hold(Loop::latent(own_rows(Loop::left_queries(at_, Loop::wide))));
    auto rope_queries = hold(Loop::rope(own_rows(Loop::left_queries(at_, Loop::wide))));
    if constexpr (Loop::wide) {
      Loop::weighed()[at_.left].arrive_warp();
      Loop::due()[at_.left].arrive_warp();
      at_.next_left(Loop::wide);
    }

    bool left_ready = false;  // Whether the step needs no masks, and its left stage has landed and been fenced.
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      const bool gathered = tile == 0 || weigher.is_masked(tile) || gathers_;  // Rows may not be from TMA.
      if (!left_ready) {
        weigher.write_masks(tile);
        Loop::landed(left).wait(at_.left);
        if (gathered) fence_shared_for_async();
      }
      Scores scores;
      start_scores(scores, latent_queries, rope_queries, gathered);
      if (Loop::wide && tile > 0) Loop::due()[before(at_.left, left_buffers)].arrive_warp();
      const bool sees_all = weigher.sees_all(tile, at_.left);
      const auto step = at_;
      at_.next_left(Loop::wide);
      at_.next_right();
      if constexpr (Loop::wide) {
        wait_products<1>();
        sync_group(score_group);  // The weights will overwrite the RoPE part.
        left_ready = !weigher.is_masked(tile + 1) && ballot(!Loop::landed(left).is_over(at_.left)) == 0;
        if (left_ready && gathers_) fence_shared_for_async();
      }
      wait_products(scores);

      bool weighed = false;
      if constexpr (Loop::wide) {
        weighed = tile > 0 && sees_all && problem_.log2_scale > 0 &&
                  weigher.try_to_weigh(Loop::weights(step.left), scores, problem_.log2_scale, step.left);
      }
      if (!weighed) {
        for_each(scores, [&](Row, Column, float& score) { score = rounded_product(score, problem_.log2_scale); });
        weigher.weigh(Loop::weights(step.left), scores, tile, step.left, sees_all);
      }
      Loop::weighed()[step.left].arrive_warp();
      if (Loop::wide && tile + 1 == tiles) Loop::due()[step.left].arrive_warp();
    }
    weigher.end(1);
  }

  template <class Latent, class Rope>
  TEGULA_DEVICE void start_scores(Scores& scores, Latent& latent_queries, Rope& rope_queries, bool gathered) const {
    multiply(scores, latent_queries, Loop::latent(Loop::left_stage(at_.left)), false);
    const bool right_landed = Loop::landed(right).is_over(at_.right);
    multiply(scores, rope_queries, Loop::rope(Loop::left_stage(at_.left)), true);
    if (Loop::wide) commit_products();
    if (!right_landed) Loop::landed(right).wait(at_.right);
    if (gathered) fence_shared_for_async();
    multiply(scores, own_rows(Loop::right_queries()), Loop::right_stage(at_.right), true);
    commit_products();
  }

  template <class Tile>
  [[nodiscard]] TEGULA_DEVICE auto own_rows(Tile queries) const {
    return queries.template part<Loop::rows, Tile::columns>(Loop::first_query_row(piece_, Loop::wide), 0);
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

  const Split& split_;
  const Problem& problem_;
  bool gathers_ = gathers_throughout(problem_);
  Cursor piece_;
  typename Loop::Position at_;
};

}  // namespace tegula::mla::sm90::plain
