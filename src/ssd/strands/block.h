// What a block looks like in the two scans that run on every GPU, `portable` and `general`.
#pragma once

#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

namespace tegula::ssd {

using tile::Column;
using tile::Row;

namespace by_strands {

constexpr int square = 16;  ///< The side of the smallest register tile.
constexpr int chunk = 2 * square;

/// A strand is some channels of a head, and a block's strands are neighbours in a group. Each has two warps: one holds
/// its state, and the other feeds it.
constexpr int strands = 4;
constexpr int block_threads = 2 * strands * tile::warp_size;

/// The block's barrier, for warps that reach it at different places.
TEGULA_DEVICE void sync_strands() {
#if TEGULA_CDNA
  tile::sync_block();
#else
  tile::sync_roles(1, block_threads);
#endif
}

/// Where a strand lies.
struct Place {
  int strand;  ///< Within the block.
  int row;
  int group;
  int first_head;  ///< Of the block.
  int head;
  int first_channel;
  int channels;  ///< 0 or less past the head's end.
};

/// Where a run has got to.
struct Moment {
  unsigned done;  ///< The tokens before this chunk.

  [[nodiscard]] TEGULA_DEVICE int chunks() const { return static_cast<int>(done / chunk); }
  [[nodiscard]] TEGULA_DEVICE int turn() const { return chunks() & 1; }
  [[nodiscard]] TEGULA_DEVICE Moment next() const { return {done + chunk}; }
  [[nodiscard]] TEGULA_DEVICE Moment previous() const { return {done - chunk}; }
};

/// One of the squares of a chunk's mask [s][t] that lie on or above the diagonal, counted row by row.
struct MaskSquare {
  static constexpr int count = 3;

  int index;

  [[nodiscard]] TEGULA_DEVICE int top() const { return (index >> 1) * square; }
  [[nodiscard]] TEGULA_DEVICE int left() const { return ((index + 1) >> 1) * square; }

  /// Of this lane's first t on its first s.
  [[nodiscard]] TEGULA_DEVICE int lead() const {
    return left() + tile::ColumnMap<square>::at(0) - top() - tile::RowMap<square, 1>::at(0);
  }

  /// Whether s <= t in the chunk.
  TEGULA_DEVICE static bool is_causal(Row s, Column t, int lead) {
    return tile::Lanes::row(0, s.slot) - tile::Lanes::column(0, t.slot) <= lead;
  }
};

}  // namespace by_strands
}  // namespace tegula::ssd
