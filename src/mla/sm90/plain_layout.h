// The stages of a 16-bit cache, whose tiles the tensor cores read where TMA puts them.
#pragma once

#include "mla/sm90/rows.h"

namespace tegula::mla::sm90::plain {

/// Keys pass through two rings of stages. The left one holds the first half of the latent part, then the RoPE part.
/// The right one holds the second half. The left barrier also covers the queries.
constexpr int right_stages = 2;
constexpr int left_buffers = 3;

TEGULA_DEVICE constexpr int left_stages(bool wide) { return wide ? left_buffers : left_buffers - 1; }

/// For a latent part of `Width` columns. In a wide loop, the left value group holds each product back until the next
/// softmax. With `BothHoldBack` the right one does too, which leaves its stage only the time to refill from L2.
///
/// A wide loop holds the left side of its queries in registers. That gets there through a left stage, in a step of its
/// own. Any other keeps it in the last left buffer, where each open piece has half of the rows.
template <class Element, int Width, int MinRows, int MaxRows, bool BothHoldBack>
struct Stages : RowMemory<MaxRows> {
  using T = Element;
  using Memory = RowMemory<MaxRows>;
  static constexpr int min_rows = MinRows;
  static constexpr bool both_hold_back = BothHoldBack;
  static constexpr int half = Width / 2;

  using Left = SharedTile<T, tile_keys, half + rope_columns>;
  using Right = SharedTile<T, tile_keys, half>;
  static constexpr int right_at = Memory::tiles_at + left_buffers * Left::bytes;
  static constexpr int shared_bytes = right_at + (right_stages + 1) * Right::bytes;

  /// A role's place in both rings.
  struct Position {
    Cursor left;
    Cursor right;

    TEGULA_DEVICE void next_left(bool wide) { left.advance(left_stages(wide)); }
    TEGULA_DEVICE void next_right() { right.advance(right_stages); }
  };

  TEGULA_DEVICE static Left left_stage(Cursor step) {
    return {shared_memory() + Memory::tiles_at + step.stage * Left::bytes};
  }
  TEGULA_DEVICE static Right right_stage(Cursor step) {
    return {shared_memory() + right_at + step.stage * Right::bytes};
  }

  TEGULA_DEVICE static Left left_queries(const Position& at, bool wide) {
    return left_stage({wide ? at.left.stage : left_buffers - 1});
  }
  TEGULA_DEVICE static Right right_queries() { return right_stage({right_stages}); }

  TEGULA_DEVICE static int first_query_row(Cursor piece, bool wide) { return wide ? 0 : piece.stage * light_rows; }

  /// The two parts of a left side.
  template <class Tile>
  TEGULA_DEVICE static auto latent(Tile tile) {
    return tile.template part<Tile::rows, half>(0, 0);
  }
  template <class Tile>
  TEGULA_DEVICE static auto rope(Tile tile) {
    return tile.template part<Tile::rows, rope_columns>(0, half);
  }
};

/// One main loop.
template <class Stages, int Rows>
struct Loop : RowShape<Stages, Rows, Rows == wide_rows> {
  static constexpr bool wide = Rows == wide_rows;
  static constexpr bool can_track_tops = true;

  /// A value group's sums come in slices, since no instruction may need more registers than a thread starts with.
  static constexpr int slice_columns = wide ? 128 : Stages::half;
  using Slice = Accumulator<wide ? Rows : slice_columns, wide ? slice_columns : Rows, warpgroup_warps>;

  /// The weights take the place of the keys' RoPE part, which only the scores need.
  TEGULA_DEVICE static SharedTile<typename Stages::T, tile_keys, Rows> weights(Cursor step) {
    return {Stages::rope(Stages::left_stage(step)).base};
  }
};

}  // namespace tegula::mla::sm90::plain
