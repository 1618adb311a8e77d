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

/// Loads the part of a shared tile, plain or transposed, whose corner is at multiples of 16.
template <class T, int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void load(ByteOperand<T, Rows, Columns, Warps>& target, Tile source, int row = 0, int column = 0) {
  detail::check_part<T, Rows, Columns, Tile>();
  detail::for_each_block<Rows, Columns / 32, Warps>([&](int strip, int top, int block) {
    uint32_t* words = &target.pairs.values[strip][detail::block_words * block];
    detail::load_block(words, source, row + top, column + 32 * block);
  });
}

}  // namespace tegula::tile
