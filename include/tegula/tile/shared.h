// Typed views of shared memory. A view is one address; its type carries the shape and the swizzle.
#pragma once

#include <algorithm>

#include "tegula/tile/arch/target.h"

namespace tegula::tile {

template <class T>
struct SharedArray {
  Shared base;

  [[nodiscard]] TEGULA_DEVICE Shared at(int index) const { return base + index * int{sizeof(T)}; }
  [[nodiscard]] TEGULA_DEVICE SharedArray from(int index) const { return {at(index)}; }
  [[nodiscard]] TEGULA_DEVICE T load(int index) const { return load_shared<T>(at(index)); }
  TEGULA_DEVICE void store(int index, T value) const { store_shared(at(index), value); }
};

/// The widest swizzle that divides a row.
constexpr int widest_swizzle(int row_bytes) { return std::min(128, row_bytes & -row_bytes); }

/// A matrix in the layout that TMA writes and wgmma reads. It is cut into panels of `SwizzleBytes` a row, stored one
/// after another. In a panel, the 16-byte pieces of a row are permuted by the row's number, so that eight rows of one
/// column lie in different banks. `base` is aligned to eight rows of a panel. `PanelRows` differs from `Rows` in a
/// part of a taller tile.
template <class T, int Rows, int Columns, int SwizzleBytes = widest_swizzle(Columns * sizeof(T)), int PanelRows = Rows>
struct SharedTile {
  static_assert(SwizzleBytes == 16 || SwizzleBytes == 32 || SwizzleBytes == 64 || SwizzleBytes == 128,
                "a swizzle spans 16, 32, 64 or 128 bytes, so a row must be a multiple of 16 bytes");
  static_assert(Columns * sizeof(T) % SwizzleBytes == 0, "a shared tile's row must be a whole number of panels");
  static_assert(Rows > 0 && Rows % 8 == 0, "a shared tile's rows must be a multiple of 8");

  using Element = T;
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;
  static constexpr int element_bits = 8 * sizeof(T);
  static constexpr int swizzle_bytes = SwizzleBytes;
  static constexpr int panel_columns = SwizzleBytes / sizeof(T);
  static constexpr int panel_stride = PanelRows * SwizzleBytes;
  static constexpr int bytes = Rows * Columns * sizeof(T);

  Shared base;

  /// An element's offset before the swizzle.
  TEGULA_HOST_DEVICE static constexpr int plain_offset(unsigned row, unsigned column) {
    return static_cast<int>(column / panel_columns * panel_stride + row * SwizzleBytes +
                            column % panel_columns * sizeof(T));
  }

  TEGULA_HOST_DEVICE static constexpr int offset(unsigned row, unsigned column) {
    const unsigned flip = row % 8 / (128 / SwizzleBytes) * 16;
    return plain_offset(row, column - column % panel_columns) +
           static_cast<int>(column % panel_columns * unsigned{sizeof(T)} ^ flip);
  }

  [[nodiscard]] TEGULA_DEVICE Shared at(int row, int column) const { return base + offset(row, column); }

  /// The part whose corner is at a multiple of 8 rows and at the start of a panel.
  template <int PartRows, int PartColumns>
  [[nodiscard]] TEGULA_DEVICE auto part(int row, int column) const {
    static_assert(PartRows <= Rows && PartColumns <= Columns, "a part must fit in its tile");
    return SharedTile<T, PartRows, PartColumns, SwizzleBytes, PanelRows>{base + plain_offset(row, column)};
  }
};

/// A shared tile with its axes exchanged. Nothing moves: loads, stores and products read it the other way.
template <class Tile>
struct Transposed {
  using Element = typename Tile::Element;
  static constexpr int rows = Tile::columns;
  static constexpr int columns = Tile::rows;

  Tile stored;

  [[nodiscard]] TEGULA_DEVICE Shared at(int row, int column) const { return stored.at(column, row); }
};

template <class Tile>
TEGULA_DEVICE Transposed<Tile> transposed(Tile tile) {
  return {tile};
}

template <class Tile>
constexpr bool is_transposed = requires(Tile tile) { tile.stored; };

}  // namespace tegula::tile
