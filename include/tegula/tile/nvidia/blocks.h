// Blocks of 16 rows by 32 bytes on NVIDIA GPUs: ldmatrix, stmatrix and mma.sync.
#pragma once

#include "tegula/tile/shared.h"

namespace tegula::tile::detail {

constexpr int block_words = 4;  ///< A lane's share.

// The 16 bytes that this lane points ldmatrix or stmatrix at, for the block at a corner.
template <class Tile>
TEGULA_DEVICE Shared matrix_row(Tile tile, int row, int column, int lane = lane_index()) {
  if constexpr (is_transposed<Tile>) {
    // Steps of 8 stored rows keep the swizzle, so all blocks of a strip share one address register.
    const Shared first = arch::opaque(tile.at(row + (lane & 8), (lane >> 4) * 8 + (lane & 7)));
    return first + column * decltype(tile.stored)::swizzle_bytes;
  } else {
    return tile.at(row + (lane & 15), column + (lane >> 4) * (16 / int{sizeof(typename Tile::Element)}));
  }
}

// A product takes words 0 and 2 of its right factor from neighbouring registers, so the middle two matrices of a load
// change places. This is the lane whose `matrix_row` does that.
TEGULA_DEVICE int right_factor_lane(int lane) { return (lane & 7) | (lane & 8) << 1 | (lane & 16) >> 1; }

// The 16 x 32 block at a corner of the transpose of `stored`.
template <class Tile>
TEGULA_DEVICE void load_transposed_bytes(uint32_t* words, Tile stored, int row, int column) {
  // ldmatrix turns pairs of bytes over, so each two of its matrices give lane (g, t) the columns 4t to 4t + 3 of the
  // rows 2g and 2g + 1. Lanes with t of 2 or 3 take their two halves in the other order, which keeps the eight stored
  // rows of a matrix in different banks.
  const int lane = lane_index();
  const int line = lane & 7;
  const int second = (lane >> 3 ^ line >> 2) & 1;
  uint32_t loaded[4];
  arch::load_matrices<true>(loaded, stored.at(column + (lane & 16) + line / 2 * 4 + 2 * second + line % 2, row));

  // The lane wants the rows g and g + 8 instead. Each shuffle carries one word from every lane.
  const uint32_t order = ((lane & 2) != 0 ? 0x4444 : 0) ^ (lane >= 16 ? 0x1111 : 0);
  const bool odd = (lane & 4) != 0;
  const int giver = lane / 8 * 4 + lane % 4 + (odd ? 16 : 0);
  TEGULA_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const uint32_t one = shuffle(permute_bytes(loaded[i], loaded[i + 1], 0x6420 ^ order), giver);
    const uint32_t other = shuffle(permute_bytes(loaded[i], loaded[i + 1], 0x7531 ^ order), giver ^ 16);
    words[i] = odd ? other : one;
    words[i + 1] = odd ? one : other;
  }
}

/// The block at a corner of a plain or transposed tile of 8- or 16-bit elements.
template <class Tile>
TEGULA_DEVICE void load_block(uint32_t* words, Tile tile, int row, int column) {
  if constexpr (is_transposed<Tile> && sizeof(typename Tile::Element) == 1) {
    load_transposed_bytes(words, tile.stored, row, column);
  } else {
    arch::load_matrices<is_transposed<Tile>>(words, matrix_row(tile, row, column));
  }
}

/// The same for 16-bit elements, into the registers where a product wants its right factor.
template <class Tile>
TEGULA_DEVICE void load_right_block(uint32_t* words, Tile tile, int row, int column) {
  const int lane = lane_index();
  uint32_t loaded[4];
  arch::load_matrices<is_transposed<Tile>>(loaded, matrix_row(tile, row, column, right_factor_lane(lane)));
  words[0] = loaded[0];
  words[1] = loaded[2];
  words[2] = loaded[1];
  words[3] = loaded[3];
}

/// The reverse of `load_block`, for 16-bit elements. `Columns` is 8 for the left half of a block.
template <int Columns, class Tile>
TEGULA_DEVICE void store_block(Tile tile, const uint32_t* words, int row, int column) {
  arch::store_matrices<is_transposed<Tile>, Columns / 4>(matrix_row(tile, row, column), words);
}

/// The register of this lane's element at a row and a column of a transposed tile, and of its neighbour.
/// `pair_at(row, column)` gives two neighbours in a row of the tile as it is stored.
template <class PairAt>
TEGULA_DEVICE uint32_t transposed_pair(int row, int column, PairAt pair_at) {
  // The lane takes its own place in the 8 x 8 block's mirror image, which the warp then turns over.
  const int down = Lanes::row(lane_index(), 0);
  const int right = Lanes::column(lane_index(), 0);
  return arch::transpose_matrix(pair_at(column - right + down, row - down + right));
}

/// sums += a x b transposed, all 16 x 16.
template <Half T>
TEGULA_DEVICE void multiply_blocks(float* sums, const uint32_t* a, const uint32_t* b) {
  arch::mma_16x8x16<T>(sums, a, b[0], b[2]);
  arch::mma_16x8x16<T>(sums + 4, a, b[1], b[3]);
}

}  // namespace tegula::tile::detail
