// Moves between shared memory and registers. Whole warps call these.
#pragma once

#include "tegula/tile/registers.h"
#include "tegula/tile/shared.h"

namespace tegula::tile {
namespace detail {

// The 16 bytes that this lane points ldmatrix or stmatrix at, for the 16 x 16 block whose corner is given.
template <class Tile>
TEGULA_DEVICE Shared matrix_row(Tile tile, int row, int column) {
  const int lane = lane_index();
  if constexpr (is_transposed<Tile>) {
    return tile.stored.at(column + (lane >> 4) * 8 + (lane & 7), row + (lane & 8));
  } else {
    return tile.at(row + (lane & 15), column + (lane >> 4) * 8);
  }
}

}  // namespace detail

/// Loads the part of a shared tile, plain or transposed, whose corner is at multiples of 8.
template <Half T, int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void load(Operand<T, Rows, Columns, Warps>& target, Tile source, int row = 0, int column = 0) {
  static_assert(std::same_as<T, typename Tile::Element>, "an operand must have its shared tile's element type");
  static_assert(Rows <= Tile::rows && Columns <= Tile::columns, "an operand must fit in the tile that it is read from");
  static_assert(Columns % 16 == 0, "an operand is loaded 16 columns at a time");
  TEGULA_UNROLL
  for (int strip = 0; strip < target.strips; ++strip) {
    const int top = row + RowMap<Rows, Warps>::strip_start(strip);
    TEGULA_UNROLL
    for (int block = 0; block < Columns / 16; ++block) {
      arch::load_matrices<is_transposed<Tile>>(&target.values[strip][4 * block],
                                               detail::matrix_row(source, top, column + 16 * block));
    }
  }
}

/// The reverse of `load`.
template <Half T, int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void store(Tile target, const Operand<T, Rows, Columns, Warps>& source, int row = 0, int column = 0) {
  static_assert(std::same_as<T, typename Tile::Element>, "an operand must have its shared tile's element type");
  static_assert(Rows <= Tile::rows && Columns <= Tile::columns,
                "an operand must fit in the tile that it is written to");
  TEGULA_UNROLL
  for (int strip = 0; strip < source.strips; ++strip) {
    const int top = row + RowMap<Rows, Warps>::strip_start(strip);
    TEGULA_UNROLL
    for (int block = 0; block < Columns / 16; ++block) {
      arch::store_matrices<is_transposed<Tile>, 4>(detail::matrix_row(target, top, column + 16 * block),
                                                   &source.values[strip][4 * block]);
    }
    if constexpr (Columns % 16 != 0) {
      arch::store_matrices<is_transposed<Tile>, 2>(detail::matrix_row(target, top, column + Columns - 8),
                                                   &source.values[strip][Columns / 16 * 4]);
    }
  }
}

template <int Rows, int Warps>
TEGULA_DEVICE void load(PerRow<Rows, Warps>& target, SharedArray<float> source) {
  for_each(target, [&](Row row, float& value) { value = source.load(row); });
}

/// `source` is aligned to a lane's run of columns.
template <int Columns>
TEGULA_DEVICE void load(PerColumn<Columns>& target, SharedArray<float> source) {
  TEGULA_UNROLL
  for (int slot = 0; slot < ColumnMap<Columns>::slots; slot += Lanes::column_run) {
    const auto run = load_shared<Vector<float, Lanes::column_run>>(source.at(ColumnMap<Columns>::at(slot)));
    TEGULA_UNROLL
    for (int i = 0; i < Lanes::column_run; ++i) target.values[slot + i] = run[i];
  }
}

}  // namespace tegula::tile
