// Tiles of 8- and 4-bit elements, which become 16-bit operands as they are loaded.
#pragma once

#include "tegula/math/formats.h"
#include "tegula/tile/blocks.h"
#include "tegula/tile/registers.h"

namespace tegula::tile {

/// A shared tile of 4-bit elements, two neighbours in a row to a byte. Copies and TMA fill its `packed` bytes.
template <Narrow T, int Rows, int Columns, int SwizzleBytes = widest_swizzle(Columns / 2)>
struct NibbleTile {
  static_assert(width_of<T> == 4 && Columns % 2 == 0, "a nibble tile holds pairs of 4-bit elements");

  using Element = T;
  using Packed = SharedTile<uint8_t, Rows, Columns / 2, SwizzleBytes>;
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;
  static constexpr int bytes = Packed::bytes;
  static constexpr int element_bits = 4;

  Packed packed;

  /// The byte that holds an element.
  [[nodiscard]] TEGULA_DEVICE Shared at(int row, int column) const { return packed.at(row, column >> 1); }
};

struct Unscaled {};

namespace detail {

// An element of a stored tile and its right-hand neighbour, as an operand's register.
template <Half H, class Tile, class Scale>
TEGULA_DEVICE uint32_t convert_pair(Tile tile, int row, int column, Scale scale) {
  using T = typename Tile::Element;
  static_assert(Tile::element_bits == width_of<T>, "4-bit elements must lie in a NibbleTile");
  const uint32_t codes = load_shared<std::conditional_t<width_of<T> == 8, uint16_t, uint8_t>>(tile.at(row, column));
  if constexpr (std::same_as<Scale, Unscaled>) {
    return widen<H, T>(codes);
  } else {
    const FloatPair pair = unpack<T>(codes);
    return pack<H>(pair.first * scale(row, column), pair.second * scale(row, column + 1));
  }
}

}  // namespace detail

/// Loads the part of a shared tile of FP8, int8 or 4-bit elements, plain or transposed, whose corner is at multiples
/// of 8. Without a scale the result is exact. With one, each element is multiplied in float32 by `scale(row, column)`,
/// and then rounded. The row and column are the element's in the tile as it is stored, whichever way it is read.
template <Half H, int Rows, int Columns, int Warps, class Tile, class Scale = Unscaled>
TEGULA_DEVICE void load_converted(Operand<H, Rows, Columns, Warps>& target, Tile source, int row = 0, int column = 0,
                                  Scale scale = {}) {
  static_assert(Narrow<typename Tile::Element>, "a converting load takes 8- or 4-bit elements");
  static_assert(Rows <= Tile::rows && Columns <= Tile::columns, "an operand must fit in the tile that it is read from");
  target.template for_each<2>([&](Row own_row, Column own_column) {
    uint32_t& word = target.values[target.strip(own_row)][target.index(own_row, own_column) / 2];
    if constexpr (is_transposed<Tile>) {
      word = detail::transposed_pair(row + own_row, column + own_column, [&](int down, int right) {
        return detail::convert_pair<H>(source.stored, down, right, scale);
      });
    } else {
      word = detail::convert_pair<H>(source, row + own_row, column + own_column, scale);
    }
  });
}

}  // namespace tegula::tile
