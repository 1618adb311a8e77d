// Operands from 8-bit elements that were loaded as 16-bit pairs. That is the quickest way, but it reorders columns.
#pragma once

#include "tegula/math/formats.h"
#include "tegula/tile/fragments.h"

namespace tegula::tile {

/// Loads 16 rows of 32 elements of type `Code` from a tile that is typed as their pairs, from the pair `column` on.
/// Column c of `halves[h]` is element `c / 2 * 4 + 2 * h + c % 2`.
template <Narrow Code, Half H, class Tile>
TEGULA_DEVICE void load_halves(Operand<H, 16, 16> (&halves)[2], Tile pairs, int column) {
  Operand<typename Tile::Element, 16, 16> loaded;
  load(loaded, pairs, 0, column);
  TEGULA_UNROLL
  for (int i = 0; i < detail::block_words; ++i) {
    halves[0].values[0][i] = widen<H, Code>(loaded.values[0][i]);
    halves[1].values[0][i] = widen<H, Code>(loaded.values[0][i] >> 16);
  }
}

/// The same elements transposed. Row r of `halves[h]` is element `2 * r + h` of each stored row.
template <Narrow Code, Half H, class Tile>
TEGULA_DEVICE void load_transposed_halves(Operand<H, 16, 16> (&halves)[2], Tile pairs, int column) {
  Operand<typename Tile::Element, 16, 16> loaded;
  load(loaded, transposed(pairs), column, 0);
  TEGULA_UNROLL
  for (int i = 0; i < detail::block_words; ++i) {
    halves[0].values[0][i] = widen<H, Code>(permute_bytes(loaded.values[0][i], 0, 0x20));
    halves[1].values[0][i] = widen<H, Code>(permute_bytes(loaded.values[0][i], 0, 0x31));
  }
}

}  // namespace tegula::tile
