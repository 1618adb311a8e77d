// The register tiles of the main kernel, whose rows are the 64 tokens of a half, and small operations on them.
#pragma once

#include "tegula/tile/strips.h"

#include "ssd/sm90_backward/scales.h"

namespace tegula::ssd::sm90::backward {

constexpr int strips = half_tokens / mask_square;

using Square = Accumulator<half_tokens, half_tokens, warpgroup_warps>;
template <Half T, int Columns = half_tokens>
using FactorOf = Operand<T, half_tokens, Columns, warpgroup_warps>;
template <Half T>
using StripOf = FactorOf<T, mask_square>;
using PerToken = PerRow<half_tokens, warpgroup_warps>;

template <class Tile>
TEGULA_DEVICE auto half_of(Tile tile, int half) {
  return tile.template part<half_tokens, Tile::columns>(half * half_tokens, 0);
}

/// The compiler would keep the number of each row and column in a register. These use constants from a lane's first.
TEGULA_DEVICE int rows_down(Row row) { return Lanes::row(0, row.slot); }
TEGULA_DEVICE int columns_right(Column column) { return Lanes::column(0, column.slot); }
TEGULA_DEVICE int first_below_diagonal() { return Square::Rows::at(0) - Square::Columns::at(0); }

/// Whether column - row is at least `distance`.
TEGULA_DEVICE bool is_above_diagonal(Row row, Column column, int distance) {
  return first_below_diagonal() <= columns_right(column) - rows_down(row) - distance;
}

/// Whether this lane holds its rows' elements of the diagonal.
TEGULA_DEVICE bool holds_diagonal() { return (first_below_diagonal() & (mask_square - Lanes::column_run)) == 0; }

/// Those elements, or zeros.
TEGULA_DEVICE PerToken diagonal_of(const Square& square) {
  PerToken diagonal = {};
  Square::for_each([&](Row row, Column column) {
    const int distance = columns_right(column) - rows_down(row);
    if (distance >= 0 && distance % mask_square < Lanes::column_run && first_below_diagonal() == distance) {
      diagonal[row] = square(row, column);
    }
  });
  return diagonal;
}

TEGULA_DEVICE void store_diagonal(SharedArray<float> target, PerToken diagonal) {
  if (!holds_diagonal()) return;
  for_each(diagonal, [&](Row row, float value) { target.store(Square::Rows::at(0) + rows_down(row), value); });
}

TEGULA_DEVICE PerToken per_row(TokenValues values) {
  PerToken result;
  const Shared first = values.at(Square::Rows::at(0));
  for_each(result,
           [&](Row row, float& value) { value = load_shared<float>(first + TokenValues::offset(rows_down(row))); });
  return result;
}

/// What goes with 16 columns of a square.
template <Half T>
struct StripInputs {
  StripOf<T> tile;
  PerColumn<mask_square> columns;
};

/// Calls `visit(index, inputs)` for each strip. `load(index)` runs one strip ahead, since shared memory is slow under
/// wgmma; the caller loads the first, ahead of its wait for the square.
template <class Inputs, class Load, class Visit>
TEGULA_DEVICE void for_each_strip(Inputs next, Load load, Visit visit) {
  TEGULA_UNROLL
  for (int index = 0; index < strips; ++index) {
    const Inputs current = next;
    if (index + 1 < strips) next = load(index + 1);
    visit(index, current);
  }
}

template <Half T, int Columns>
TEGULA_DEVICE void set_strip(FactorOf<T, Columns>& factor, int index, const StripOf<T>& strip) {
  TEGULA_UNROLL
  for (int word = 0; word < 4; ++word) factor.values[0][4 * index + word] = strip.values[0][word];
}

template <Half T, class Element>
TEGULA_DEVICE void generate_strip(FactorOf<T>& factor, int index, Element element) {
  StripOf<T> strip;
  generate(strip, element);
  set_strip(factor, index, strip);
}

template <Half T, int Columns, class Tile>
TEGULA_DEVICE void load_strips(FactorOf<T, Columns>& factor, Tile tile) {
  TEGULA_UNROLL
  for (int index = 0; index < Columns / mask_square; ++index) set_strip(factor, index, Strips(tile).load(index));
}

template <Half T, class Tile>
TEGULA_DEVICE void store_strips(Tile tile, const FactorOf<T>& factor) {
  TEGULA_UNROLL
  for (int index = 0; index < strips; ++index) {
    StripOf<T> strip;
    TEGULA_UNROLL
    for (int word = 0; word < 4; ++word) strip.values[0][word] = factor.values[0][4 * index + word];
    Strips(tile).store(index, strip);
  }
}

template <Half T, int Columns>
TEGULA_DEVICE void scale_rows(FactorOf<T, Columns>& factor, const PerToken& scales) {
  FactorOf<T, Columns>::template for_each<2>([&](Row row, Column column) {
    uint32_t& pair = factor.values[0][FactorOf<T, Columns>::index(row, column) / 2];
    pair = PairFactor<T>::of(scales[row], scales[row]).times(pair);
  });
}

TEGULA_DEVICE PerToken operator*(PerToken values, float factor) {
  for_each(values, [&](Row, float& value) { value *= factor; });
  return values;
}

template <int Columns>
TEGULA_DEVICE void scale_all(Accumulator<half_tokens, Columns, warpgroup_warps>& tile, float factor) {
  for_each(tile, [&](Row, Column, float& value) { value *= factor; });
}

}  // namespace tegula::ssd::sm90::backward
