// The score group for a quantized cache: it widens the keys in registers, and multiplies them by the queries.
#pragma once

#include "mla/sm90/coded_queries.h"
#include "mla/sm90/coded_units.h"
#include "mla/sm90/key_rows.h"
#include "mla/sm90/weigher.h"

namespace tegula::mla::sm90::coded {

template <class Loop>
class Scorer {
  using Format = typename Loop::Format;
  using Scores = typename Loop::Scores;
  using KeyUnits = std::conditional_t<Format::scaled, Units<Loop>, NoUnits>;

  /// A full loop is bound by arithmetic. It holds a step back from the value groups until this chunk of the next, so
  /// that their products run during the softmax.
  static constexpr int hand_over_chunk = Loop::full ? 4 : -1;

 public:
  TEGULA_DEVICE explicit Scorer(const Split& split)
      : split_(split), score_scale_(split.problem.score_scale()), value_scale_(split.problem.value_scale()) {}

  TEGULA_DEVICE void run() {
    fetch_queries(piece_);
    Loop::for_each_piece(piece_, [&](int tiles) { run_piece(tiles); });
  }

 private:
  TEGULA_DEVICE void fetch_queries(Cursor at) const {
    Loop::opened().wait(at);
    const Piece piece = Loop::piece(at);
    if (uniform(piece.tiles) > 0) QueryLoader<Loop>(split_).start(piece);
  }

  TEGULA_DEVICE void run_piece(int tiles) {
    QueryLoader<Loop>(split_).finish(score_scale_);
    Weigher<Loop> weigher(split_, piece_);
    bool landed = false;
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      weigher.write_masks(tile);
      if (!landed) {
        if (Loop::full && ballot(!Loop::landed(left).is_over(at_)) != 0) hand_over();
        Loop::landed(left).wait(at_);
      }

      Scores scores;
      const KeyUnits units = start_scores(scores, gathers_ || weigher.is_masked(tile));
      const Cursor step = at_;
      at_.advance(Loop::stages);
      const bool sees_all = weigher.sees_all(tile, step);
      landed = ballot(!Loop::landed(left).is_over(at_)) == 0;
      Loop::released(left).wait(before(before(step, Loop::stages), Loop::stages));  // It had this step's buffer.
      const auto scales = weigher.row_values(Loop::query_scales());
      wait_products(scores);

      for_each(scores, [&](Row key, Column row, float& score) {
        score *= Loop::fp8_queries ? score_scale_ : scales[row];
        if constexpr (Format::scaled) score = score * units.unit(key) + units.log2(key);
      });
      weigher.weigh(Loop::weights(buffer_), scores, tile, step, sees_all, units);
      buffer_ ^= 1;
      held_ = true;
      if (!Loop::full || tile + 1 == tiles) hand_over();
    }
    Cursor next = piece_;
    next.advance(open_pieces);
    fetch_queries(next);
    weigher.end(value_scale_);
  }

  TEGULA_DEVICE void hand_over() {
    if (held_) Loop::weighed()[before(at_, Loop::stages)].arrive_warp();
    held_ = false;
  }

  template <int Columns = chunk_columns, class Tile>
  TEGULA_DEVICE static auto columns_of(Tile queries, int first = 0) {
    return transposed(section<Loop::rows, Columns>(queries, 0, first));
  }

  /// A chunk of the keys as it is stored, with the ratios that go with it.
  struct Chunk {
    static constexpr int groups = std::max(Loop::Staged::ratio_groups * chunk_columns / Loop::value_width, 1);

    RowCodes<typename Loop::Code, tile_keys, chunk_columns, warpgroup_warps> codes;
    uint32_t ratios[Keys::slots][groups];

    TEGULA_DEVICE void find_ratios(const KeyUnits& units, int chunk) {
      if constexpr (Format::scaled) {
        if (chunk * chunk_columns % Format::group != 0) return;
        TEGULA_UNROLL
        for (int i = 0; i < Keys::slots * groups; ++i)
          ratios[i / groups][i % groups] = units.ratio(i / groups, chunk * chunk_columns / Format::group + i % groups);
      }
    }

    template <class Target>
    TEGULA_DEVICE void widen(Target& target) const {
      codes.widen(target, [&](Row key, int column, uint32_t pair) {
        if constexpr (Format::scaled) return combine_pairs<'*'>(pair, ratios[key.slot][column / Format::group]);
        return pair;
      });
    }
  };

  /// One chunk is widened while the tensor cores take the one before. The scores are in units.
  TEGULA_DEVICE KeyUnits start_scores(Scores& scores, bool gathered) {
    if constexpr (Loop::fp8_queries) {
      start_fp8(scores, gathered);
      return {};
    } else {
      Chunk stored;
      const KeyUnits units = start_rope(scores, stored);
      Operand<f16, tile_keys, chunk_columns, warpgroup_warps> widened[2];
      TEGULA_UNROLL
      for (int chunk = 0; chunk < Loop::chunks; ++chunk) {
        if (chunk > 0) wait_products<1>();
        stored.widen(widened[chunk % 2]);
        if (chunk + 1 < Loop::chunks) {
          stored.codes.load(Loop::keys(at_), (chunk + 1) * chunk_columns);
          stored.find_ratios(units, chunk + 1);
        }
        start_product(scores, widened[chunk % 2], columns_of(Loop::queries(), chunk * chunk_columns),
                      Format::scaled || chunk > 0);
        commit_products();
        if (chunk == hand_over_chunk) hand_over();
      }
      return units;
    }
  }

  /// Starts the product of a RoPE part that is not coded, and loads the first chunk.
  TEGULA_DEVICE KeyUnits start_rope(Scores& scores, Chunk& first) const {
    if constexpr (Format::scaled) {
      Rope rope;
      const Shared stored_rope = Loop::keys(at_).at(0, Format::rope_offset);
      load(rope, PitchedTile<bf16, tile_keys, Loop::Keys::pitch>{stored_rope});
      first.codes.load(Loop::keys(at_), 0);
      const KeyUnits units(at_, rope);
      first.find_ratios(units, 0);
      const bool two_terms = Loop::rope_terms > 1 && split_.problem.q_latent.dtype == DType::f16;
      if (two_terms) {
        start_product(scores, rope, columns_of(Loop::rope_queries(1)), false);
        commit_products();
        wait_products(scores);
      }
      start_product(scores, rope, columns_of(Loop::rope_queries(0)), two_terms);
      commit_products();
      if constexpr (Loop::rope_in_value) {
        ColumnCodes<typename Loop::Code, warpgroup_warps>::template store_dealt<Loop::Keys::pitch>(stored_rope, rope);
      }
      return units;
    } else {
      first.codes.load(Loop::keys(at_), 0);
      return {};
    }
  }

  TEGULA_DEVICE void start_fp8(Scores& scores, bool gathered) {
    if (gathered) fence_shared_for_async();
    start_product(scores, Loop::rope_keys(at_), columns_of(Loop::queries(), Loop::value_width), false);
    start_product(scores, Loop::keys(at_), columns_of<Loop::value_width>(Loop::queries()));
    commit_products();
    hand_over();
  }

  const Split& split_;
  float score_scale_;
  float value_scale_;
  bool gathers_ = Loop::fp8_queries && gathers_throughout(split_.problem);
  Cursor piece_;
  Cursor at_;
  int buffer_ = 0;
  bool held_ = false;  ///< The value groups have not been given the step before.
};

}  // namespace tegula::mla::sm90::coded
