// Tiles of 8-bit elements in registers, as they are: the layout that 8-bit matrix instructions take.
#pragma once

#include <bit>

#include "tegula/tile/fragments.h"

namespace tegula::tile {

/// An 8-bit tile, four neighbours in a row to a register.
template <class T, int Rows, int Columns, int Warps = 1>
struct ByteOperand {
  static_assert(sizeof(T) == 1, "a byte operand holds 8-bit elements");
  static_assert(Columns > 0 && Columns % 32 == 0, "a byte operand's columns must be a multiple of 32");

  using Element = T;
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;
  static constexpr int strips = RowMap<Rows, Warps>::strips;

  /// A row's bytes lie where those of a 16-bit operand of half the width would.
  Operand<f16, Rows, Columns / 2, Warps> pairs;
};

/// Calls `visit(row, column, value)` for each element that this lane holds.
template <class T, int Rows, int Columns, int Warps, class Visit>
TEGULA_DEVICE void for_each(const ByteOperand<T, Rows, Columns, Warps>& tile, Visit visit) {
  const auto& pairs = tile.pairs;
  pairs.template for_each<2>([&](Row row, Column pair) {
    const uint32_t word = pairs.values[pairs.strip(row)][pairs.index(row, pair) / 2];
    TEGULA_UNROLL
    for (int i = 0; i < 4; ++i) visit(row, 2 * pair + i, std::bit_cast<T>(static_cast<uint8_t>(word >> 8 * i)));
  });
}

namespace detail {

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

}  // namespace detail

/// Loads the part of a shared tile, plain or transposed, whose corner is at multiples of 16.
template <class T, int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void load(ByteOperand<T, Rows, Columns, Warps>& target, Tile source, int row = 0, int column = 0) {
  detail::check_part<T, Rows, Columns, Tile>();
  detail::for_each_block<Rows, Columns / 32, Warps>([&](int strip, int top, int block) {
    uint32_t* words = &target.pairs.values[strip][4 * block];
    if constexpr (is_transposed<Tile>) {
      detail::load_transposed_bytes(words, source.stored, row + top, column + 32 * block);
    } else {
      arch::load_matrices<false>(words, detail::matrix_row(source, row + top, column + 32 * block));
    }
  });
}

}  // namespace tegula::tile
