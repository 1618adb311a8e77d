// Tiles and vectors held in registers, spread over lanes. Kernels reach elements by row and column, never by lane.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/warp.h"

namespace tegula::tile {

/// One of this lane's rows. It converts to the row's number, and indexes any tile or vector with the same rows.
struct Row {
  int number;
  int slot;  ///< A constant once loops are unrolled.

  TEGULA_DEVICE operator int() const { return number; }  // NOLINT(misc-explicit-constructor)
};

/// Likewise for a column.
struct Column {
  int number;
  int slot;

  TEGULA_DEVICE operator int() const { return number; }  // NOLINT(misc-explicit-constructor)
};

/// Rows dealt in strips to `Warps` consecutive warps, the first of which has an index that `Warps` divides.
template <int Rows, int Warps>
struct RowMap {
  static_assert(Rows > 0 && Rows % (Warps * Lanes::strip_rows) == 0,
                "a register tile's rows must be a multiple of 16 for each of its warps");

  using Index = Row;
  static constexpr int strips = Rows / (Warps * Lanes::strip_rows);
  static constexpr int slots = strips * Lanes::row_slots;
  static constexpr int peers = Lanes::row_peers;

  /// The first row of one of this warp's strips.
  TEGULA_DEVICE static int strip_start(int strip) {
    const int warp = static_cast<int>(static_cast<unsigned>(thread_index()) / warp_size % Warps);
    return (strip * Warps + warp) * Lanes::strip_rows;
  }

  TEGULA_DEVICE static Row at(int slot) {
    return {strip_start(slot / Lanes::row_slots) + Lanes::row(lane_index(), slot % Lanes::row_slots), slot};
  }
};

template <int Columns>
struct ColumnMap {
  static_assert(Columns > 0 && Columns % Lanes::column_group == 0,
                "a register tile's columns must be a multiple of 8, and of 16 on CDNA");

  using Index = Column;
  static constexpr int slots = Columns / Lanes::column_group * Lanes::column_run;
  static constexpr int peers = Lanes::column_peers;

  TEGULA_DEVICE static Column at(int slot) { return {Lanes::column(lane_index(), slot), slot}; }
};

/// One value for each row, or each column, of a tile. Every lane that holds part of the row or column has a copy.
template <class Map>
struct RegisterVector {
  float values[Map::slots];

  TEGULA_DEVICE float& operator[](typename Map::Index index) { return values[index.slot]; }
  TEGULA_DEVICE float operator[](typename Map::Index index) const { return values[index.slot]; }
};

template <int Rows, int Warps = 1>
using PerRow = RegisterVector<RowMap<Rows, Warps>>;
template <int Columns>
using PerColumn = RegisterVector<ColumnMap<Columns>>;

template <int RowCount, int ColumnCount, int Warps>
struct TileShape {
  using Rows = RowMap<RowCount, Warps>;
  using Columns = ColumnMap<ColumnCount>;
  static constexpr int rows = RowCount;
  static constexpr int columns = ColumnCount;
  static constexpr int strips = Rows::strips;
  static constexpr int strip_elements = Lanes::row_slots * Columns::slots;

  TEGULA_DEVICE static int strip(Row row) { return row.slot / Lanes::row_slots; }
  TEGULA_DEVICE static int index(Row row, Column column) {
    return Lanes::index(row.slot % Lanes::row_slots, column.slot);
  }

  /// Calls `visit(row, column)` for this lane's elements; with `Step` 2, for the first of each two neighbours.
  template <int Step = 1, class Visit>
  TEGULA_DEVICE static void for_each(Visit visit) {
    TEGULA_UNROLL
    for (int column = 0; column < Columns::slots; column += Step) {
      TEGULA_UNROLL
      for (int row = 0; row < Rows::slots; ++row) visit(Rows::at(row), Columns::at(column));
    }
  }
};

/// A float32 tile: the result of a product.
template <int Rows, int Columns, int Warps = 1>
struct Accumulator : TileShape<Rows, Columns, Warps> {
  using Shape = TileShape<Rows, Columns, Warps>;

  float values[Shape::strips][Shape::strip_elements];

  TEGULA_DEVICE float& operator()(Row row, Column column) {
    return values[Shape::strip(row)][Shape::index(row, column)];
  }
  TEGULA_DEVICE float operator()(Row row, Column column) const {
    return values[Shape::strip(row)][Shape::index(row, column)];
  }
};

/// A 16-bit tile, two elements to a register: a factor of a product.
template <Half T, int Rows, int Columns, int Warps = 1>
struct Operand : TileShape<Rows, Columns, Warps> {
  using Shape = TileShape<Rows, Columns, Warps>;
  using Element = T;

  uint32_t values[Shape::strips][Shape::strip_elements / 2];

  TEGULA_DEVICE float operator()(Row row, Column column) const {
    const int index = Shape::index(row, column);
    const FloatPair pair = unpack<T>(values[Shape::strip(row)][index / 2]);
    return index % 2 == 0 ? pair.first : pair.second;
  }
};

/// Calls `visit(row, column, value)` for each element that this lane holds.
template <int Rows, int Columns, int Warps, class Visit>
TEGULA_DEVICE void for_each(Accumulator<Rows, Columns, Warps>& tile, Visit visit) {
  tile.for_each([&](Row row, Column column) { visit(row, column, tile(row, column)); });
}

/// Calls `visit(row, column, first, second)` for this lane's elements, two neighbours in a row at a time.
template <int Rows, int Columns, int Warps, class Visit>
TEGULA_DEVICE void for_each_pair(Accumulator<Rows, Columns, Warps>& tile, Visit visit) {
  tile.template for_each<2>([&](Row row, Column column) {
    visit(row, column, tile(row, column), tile(row, Column{column + 1, column.slot + 1}));
  });
}

/// Calls `visit(index, value)` for each value that this lane holds.
template <class Map, class Visit>
TEGULA_DEVICE void for_each(RegisterVector<Map>& vector, Visit visit) {
  TEGULA_UNROLL
  for (int slot = 0; slot < Map::slots; ++slot) visit(Map::at(slot), vector.values[slot]);
}

/// True in one lane of those that hold copies of a vector's values, so that each is written out once.
template <class Map>
TEGULA_DEVICE bool holds_first_copy(const RegisterVector<Map>& /*vector*/) {
  return (lane_index() & Map::peers) == 0;
}

template <int Rows, int Columns, int Warps>
TEGULA_DEVICE void fill(Accumulator<Rows, Columns, Warps>& tile, float constant) {
  for_each(tile, [&](Row, Column, float& value) { value = constant; });
}

template <class Map>
TEGULA_DEVICE void fill(RegisterVector<Map>& vector, float constant) {
  for_each(vector, [&](auto, float& value) { value = constant; });
}

/// Sets each element to `element(row, column)`, rounded to 16 bits.
template <Half T, int Rows, int Columns, int Warps, class Element>
TEGULA_DEVICE void generate(Operand<T, Rows, Columns, Warps>& tile, Element element) {
  tile.template for_each<2>([&](Row row, Column column) {
    tile.values[tile.strip(row)][tile.index(row, column) / 2] =
        pack<T>(element(row, column), element(row, Column{column + 1, column.slot + 1}));
  });
}

/// Rounds the columns of `source` from the constant `first_column` on.
template <Half T, int Rows, int Columns, int Warps, int SourceColumns>
TEGULA_DEVICE void convert(Operand<T, Rows, Columns, Warps>& tile,
                           const Accumulator<Rows, SourceColumns, Warps>& source, int first_column = 0) {
  static_assert(Columns <= SourceColumns, "the source of a conversion must be at least as wide as its target");
  const int skipped = first_column / Lanes::column_group * Lanes::column_run;
  generate(tile,
           [&](Row row, Column column) { return source(row, Column{column + first_column, column.slot + skipped}); });
}

/// Combines the copies of each value that the lanes of a warp hold, after each lane has built its own part.
template <class Map, class Combine>
TEGULA_DEVICE void reduce_copies(RegisterVector<Map>& vector, Combine combine) {
  for_each(vector, [&](auto, float& value) { value = reduce_lanes<Map::peers>(value, combine); });
}

/// Combines the elements of each column, over the rows that this warp holds.
template <int Rows, int Columns, int Warps, class Combine>
TEGULA_DEVICE void reduce_columns(PerColumn<Columns>& result, const Accumulator<Rows, Columns, Warps>& tile,
                                  Combine combine) {
  tile.for_each([&](Row row, Column column) {
    result[column] = row.slot == 0 ? tile(row, column) : combine(result[column], tile(row, column));
  });
  reduce_copies(result, combine);
}

}  // namespace tegula::tile
