// Tiles moved between global and shared memory by the threads themselves.
#pragma once

#include "tegula/tile/shared.h"

namespace tegula::tile {

/// A corner of a row-major global matrix, and how much of the matrix lies beyond it. Nothing past that is touched.
template <class T>
struct Window {
  T* corner;
  int64_t row_stride;
  int rows;
  int columns;

  [[nodiscard]] TEGULA_DEVICE T* at(int row, int column) const { return corner + row * row_stride + column; }

  [[nodiscard]] TEGULA_DEVICE Window moved(int down, int right) const {
    return {at(down, right), row_stride, rows - down, columns - right};
  }

  /// How many of the `count` elements from a place on lie inside.
  [[nodiscard]] TEGULA_DEVICE int inside(int row, int column, int count) const {
    const int left = columns - column;
    return row >= rows || left < 0 ? 0 : left < count ? left : count;
  }
};

/// Deals a tile to `Threads` threads in pieces of `Bytes`, neighbours in a row to neighbouring threads, and calls
/// `visit(row, column)` for the first element of each of this thread's pieces.
template <class Tile, int Threads, int Bytes, class Visit>
TEGULA_DEVICE void for_each_piece(int thread, Visit visit) {
  constexpr unsigned piece_columns = Bytes / sizeof(typename Tile::Element);
  static_assert(piece_columns > 0 && Tile::columns % piece_columns == 0, "pieces must divide a tile's row");
  constexpr unsigned row_pieces = Tile::columns / piece_columns;
  constexpr unsigned pieces = Tile::rows * row_pieces;
  const auto own = static_cast<unsigned>(thread) % Threads;
  TEGULA_UNROLL
  for (unsigned first = 0; first < pieces; first += Threads) {
    const unsigned piece = first + own;
    if (pieces % Threads != 0 && piece >= pieces) break;
    visit(static_cast<int>(piece / row_pieces), static_cast<int>(piece % row_pieces * piece_columns));
  }
}

/// Starts loading a tile with `copy_async`, with zeros outside the window. Its rows are aligned to `Bytes`.
template <int Threads, int Bytes = 16, class Tile, class T>
TEGULA_DEVICE void load_async(Tile target, Window<T> source, int thread) {
  for_each_piece<Tile, Threads, Bytes>(thread, [&](int row, int column) {
    const int count = source.inside(row, column, Bytes / sizeof(T));
    copy_async<Bytes>(target.at(row, column), count > 0 ? source.at(row, column) : source.corner, count * sizeof(T));
  });
}

/// Stores the part of a tile that lies inside the window. Its rows and its width are aligned to `Bytes`.
template <int Threads, int Bytes = 16, class Tile, class T>
TEGULA_DEVICE void store(Window<T> target, Tile source, int thread) {
  using Piece = Vector<T, Bytes / sizeof(T)>;
  for_each_piece<Tile, Threads, Bytes>(thread, [&](int row, int column) {
    if (target.inside(row, column, 1) == 0) return;
    store_global(reinterpret_cast<Piece*>(target.at(row, column)), load_shared<Piece>(source.at(row, column)));
  });
}

}  // namespace tegula::tile
