// The score group for a quantized cache: it widens the keys in registers, and multiplies them by the queries.
#pragma once

#include "mla/sm90/coded_queries.h"
#include "mla/sm90/weigher.h"

namespace tegula::mla::sm90::coded {

/// Scales can lie anywhere in float32's range. So each key gets a unit, the power of two that brings its largest scale
/// to between 2^6 and 2^7, where no code can overflow float16.
struct Units {
  int exponents[RowMap<tile_keys, warpgroup_warps>::slots];

  [[nodiscard]] TEGULA_DEVICE float log2(Row key) const { return static_cast<float>(exponents[key.slot]); }
  [[nodiscard]] TEGULA_DEVICE float unit(Row key) const { return exact_power_of_two(exponents[key.slot]); }
  [[nodiscard]] TEGULA_DEVICE float inverse(Row key) const { return exact_power_of_two(-exponents[key.slot]); }
};

template <class Loop>
class Scorer {
  using Format = typename Loop::Format;
  using Scores = typename Loop::Scores;
  using Keys = RowMap<tile_keys, warpgroup_warps>;
  using Rope = Operand<bf16, tile_keys, rope_columns, warpgroup_warps>;

  /// A heavy block is bound by arithmetic. It holds a step back from the value groups until this chunk of the next, so
  /// that their products run during the softmax.
  static constexpr int hand_over_chunk = Loop::heavy ? 4 : -1;

 public:
  TEGULA_DEVICE explicit Scorer(const Split& split)
      : split_(split), score_scale_(split.problem.score_scale()), value_scale_(split.problem.value_scale()) {}

  TEGULA_DEVICE void run() {
    Loop::for_each_piece(piece_, [&](int tiles) { run_piece(tiles); });
  }

 private:
  TEGULA_DEVICE void run_piece(int tiles) {
    QueryLoader<Loop>(split_, Loop::piece(piece_)).load(score_scale_);
    Weigher<Loop> weigher(split_, piece_);
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      weigher.write_masks(tile);
      if (!Loop::heavy || ballot(!Loop::landed(left).is_over(at_)) != 0) {
        hand_over();
        Loop::landed(left).wait(at_);
      }

      Scores scores;
      Operand<f16, tile_keys, Loop::rows, warpgroup_warps> weights;
      if constexpr (Format::scaled) {
        const Units units = start_with_rope(scores);
        add_codes(scores);
        for_each(scores, [&](Row key, Column row, float& score) {
          score = score * Loop::query_scales().load(row) * units.unit(key) + units.log2(key);
        });
        weigher.weigh(weights, scores, tile, at_, units);
      } else {
        add_codes(scores);
        for_each(scores, [&](Row, Column row, float& score) {
          score *= Loop::fp8_queries ? score_scale_ : Loop::query_scales().load(row);
        });
        weigher.weigh(weights, scores, tile, at_);
      }

      // The step before the last had this buffer.
      Loop::released(left).wait(before(before(at_, Loop::stages), Loop::stages));
      store(Loop::weights(buffer_), weights);
      buffer_ ^= 1;
      at_.advance(Loop::stages);
      held_ = true;
      if (!Loop::heavy || tile + 1 == tiles) hand_over();
    }
    weigher.end(value_scale_);
  }

  TEGULA_DEVICE void hand_over() {
    if (held_) Loop::weighed(left)[before(at_, Loop::stages)].arrive_warp();
    held_ = false;
  }

  template <class Tile>
  TEGULA_DEVICE static auto chunk_of(Tile queries, int chunk = 0) {
    return transposed(queries.template part<Loop::rows, chunk_columns>(0, chunk * chunk_columns));
  }

  /// Sets the scores to the RoPE part's, in units, and works out the step's ratios while the tensor cores do that.
  TEGULA_DEVICE Units start_with_rope(Scores& scores) const {
    Rope rope;
    load(rope, PitchedTile<bf16, tile_keys, Loop::Keys::pitch>{Loop::keys(at_).at(0, Format::rope_offset)});
    start_product(scores, rope, chunk_of(Loop::rope_queries(0)), false);
    commit_products();
    const Units units = write_ratios(rope);
    wait_products(scores);
    if (Loop::rope_terms > 1 && split_.problem.q_latent.dtype == DType::f16) {
      start_product(scores, rope, chunk_of(Loop::rope_queries(1)));
      commit_products();
      wait_products(scores);
    }
    for_each(scores, [&](Row key, Column, float& score) { score *= units.inverse(key); });
    return units;
  }

  /// The lanes that hold a key take turns at its groups.
  [[nodiscard]] TEGULA_DEVICE Units write_ratios(const Rope& rope) const {
    using Scale = typename Format::Scale;
    constexpr int peers = Keys::peers + 1;
    constexpr int turns = Loop::Staged::ratio_groups / peers;
    const int first = lane_index() & Keys::peers;
    Units units;
    TEGULA_UNROLL
    for (int slot = 0; slot < Keys::slots; ++slot) {
      const Row key = Keys::at(slot);
      const SharedArray<Scale> stored{Loop::keys(at_).at(key, Loop::Staged::scales_at)};
      float scales[turns];
      float peak = 0;
      TEGULA_UNROLL
      for (int turn = 0; turn < turns; ++turn) {
        const int group = first + turn * peers;
        scales[turn] = group < Format::groups ? to_float(stored.load(group)) : 0;
        peak = fmaxf(peak, fabsf(scales[turn]));
      }
      int exponent = exponent_of(peak) - 6;
      if constexpr (Loop::rope_in_value) exponent = larger(exponent, rope_exponent(rope, key) - 14);
      units.exponents[slot] = within(reduce_lanes<Keys::peers>(exponent, Max{}), -64, 120);
      TEGULA_UNROLL
      for (int turn = 0; turn < turns; ++turn) {
        const int group = first + turn * peers;
        store_shared(Loop::ratio(at_, group, key), group < Format::groups
                                                       ? from_float<f16>(scales[turn] * units.inverse(key)).bits
                                                       : from_float<bf16>(units.inverse(key)).bits);
      }
    }
    sync_warp();
    return units;
  }

  TEGULA_DEVICE static int rope_exponent(const Rope& rope, Row key) {
    uint32_t peaks = 0;
    rope.template for_each<2>([&](Row row, Column column) {
      if (row.slot == key.slot) peaks = larger_magnitudes(peaks, rope.values[0][Rope::index(row, column) / 2]);
    });
    return peak_exponent(peaks);
  }

  /// A chunk of the keys as it is stored, with the ratios that go with it.
  struct Chunk {
    static constexpr int groups = std::max(Loop::Staged::ratio_groups * chunk_columns / value_width, 1);

    RowCodes<typename Loop::Code, tile_keys, chunk_columns, warpgroup_warps> codes;
    uint32_t ratios[Keys::slots][groups];

    TEGULA_DEVICE void load(Cursor step, int chunk) {
      codes.load(Loop::keys(step), chunk * chunk_columns);
      if constexpr (Format::scaled) {
        if (chunk * chunk_columns % Format::group != 0) return;
        TEGULA_UNROLL
        for (int i = 0; i < Keys::slots * groups; ++i) {
          const int group = chunk * chunk_columns / Format::group + i % groups;
          ratios[i / groups][i % groups] = load_shared<uint16_t>(Loop::ratio(step, group, Keys::at(i / groups)));
        }
      }
    }

    template <class Target>
    TEGULA_DEVICE void widen(Target& target) const {
      codes.widen(target, [&](Row key, int column, uint32_t pair) {
        if constexpr (Format::scaled)
          return combine_pairs<'*'>(pair, permute_bytes(ratios[key.slot][column / Format::group], 0, 0x1010));
        return pair;
      });
    }
  };

  /// One chunk is widened while the tensor cores take the one before.
  TEGULA_DEVICE void add_codes(Scores& scores) {
    if constexpr (Loop::fp8_queries) {
      add_fp8(scores);
    } else {
      Chunk stored;
      stored.load(at_, 0);
      Operand<f16, tile_keys, chunk_columns, warpgroup_warps> widened[2];
      TEGULA_UNROLL
      for (int chunk = 0; chunk < Loop::chunks; ++chunk) {
        if (chunk >= 2) wait_products<1>();
        stored.widen(widened[chunk % 2]);
        if (chunk + 1 < Loop::chunks) stored.load(at_, chunk + 1);
        start_product(scores, widened[chunk % 2], chunk_of(Loop::queries(), chunk), Format::scaled || chunk > 0);
        commit_products();
        if (chunk == hand_over_chunk) hand_over();
      }
    }
    wait_products(scores);
  }

  TEGULA_DEVICE void add_fp8(Scores& scores) {
    ByteOperand<e4m3, tile_keys, 3 * chunk_columns, warpgroup_warps> codes[2];
    TEGULA_UNROLL
    for (int third = 0; third < 3; ++third) {
      const int column = third * 3 * chunk_columns;
      if (third == 2) wait_products<1>();
      load(codes[third % 2], Loop::keys(at_), 0, column);
      start_product(scores, codes[third % 2],
                    transposed(Loop::queries().template part<Loop::rows, 3 * chunk_columns>(0, column)), third > 0);
      commit_products();
      if (Loop::heavy && third == 0) hand_over();
    }
  }

  const Split& split_;
  float score_scale_;
  float value_scale_;
  Cursor piece_;
  Cursor at_;
  int buffer_ = 0;
  bool held_ = false;  ///< The value groups have not been given the step before.
};

}  // namespace tegula::mla::sm90::coded
