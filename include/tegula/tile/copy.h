// Tiles moved between global and shared memory by the threads themselves.
#pragma once

#include "tegula/tile/global.h"
#include "tegula/tile/map.h"
#include "tegula/tile/shared.h"

#if TEGULA_CDNA
#include "tegula/tile/cdna/copies.h"
#endif

namespace tegula::tile {

/// Deals a tile to `Threads` threads in pieces of `Bytes`, neighbours in a row to neighbouring threads, and calls
/// `visit(row, column)` for the first element of each of this thread's pieces.
template <class Tile, int Threads, int Bytes, class Visit>
TEGULA_DEVICE void for_each_piece(int thread, Visit visit) {
  using Map = TileMap<Tile::rows, Tile::columns, Threads, 1, Bytes / int{sizeof(typename Tile::Element)}>;
  Map::for_each(thread, [&](int row, int column, int /*turn*/) { visit(row, column); });
}

namespace detail {

// Deals a tile's pieces as `for_each_piece` does, for a copy to or from a window. If the window holds the whole tile,
// it calls `whole(place, address)` for each, with little arithmetic between. If not, it calls `any(row, column)`.
template <int Threads, int Bytes, class Tile, class T, class Whole, class Any>
TEGULA_DEVICE void for_each_copy(Tile tile, Window<T> window, int thread, Whole whole, Any any) {
  constexpr unsigned piece_columns = Bytes / sizeof(T);
  constexpr unsigned row_pieces = Tile::columns / piece_columns;
  constexpr int down = Threads / row_pieces;
  if constexpr (Threads % row_pieces == 0 && requires { Tile::swizzle_bytes; }) {
    const unsigned own = static_cast<unsigned>(thread) % Threads;
    const auto row = static_cast<int>(own / row_pieces);
    const auto column = static_cast<int>(own % row_pieces * piece_columns);
    if (window.rows >= Tile::rows && window.columns >= Tile::columns) {
      T* address = window.at(row, column);
      TEGULA_UNROLL
      for (int top = 0; top < Tile::rows; top += down, address += down * window.row_stride) {
        // Steps of 8 rows keep the swizzle.
        const Shared place = tile.at(row + top % 8, column) + (top - top % 8) * Tile::swizzle_bytes;
        if (top + down <= Tile::rows || top + row < Tile::rows) whole(place, address);
      }
    } else {
      TEGULA_NO_UNROLL
      for (int next = row; next < Tile::rows; next += down) any(next, column);
    }
  } else {
    for_each_piece<Tile, Threads, Bytes>(thread, any);
  }
}

}  // namespace detail

/// Starts loading a tile with `copy_async`, with zeros outside the window. Its rows are aligned to `Bytes`. On
/// CDNA, whole warps call this, and the lanes of a warp agree on the tile and the window.
template <int Threads, int Bytes = 16, int Fetch = 128, class Tile, class T>
TEGULA_DEVICE void load_async(Tile target, Window<T> source, int thread) {
  static_assert(sizeof(T) == sizeof(typename Tile::Element), "a copy cannot change the size of an element");
#if TEGULA_CDNA
  detail::load_direct<Threads, Bytes>(target, source, thread);
#else
  const auto whole = [](Shared place, T* address) { copy_async<Bytes, Fetch>(place, address); };
  detail::for_each_copy<Threads, Bytes>(target, source, thread, whole, [&](int row, int column) {
    const int count = source.inside(row, column, Bytes / sizeof(T));
    copy_async<Bytes, Fetch>(target.at(row, column), count > 0 ? source.at(row, column) : source.corner,
                             count * sizeof(T));
  });
#endif
}

/// Stores the part of a tile that lies inside the window. Its rows are aligned to `Bytes`.
template <int Threads, int Bytes = 16, class Tile, class T>
TEGULA_DEVICE void store(Window<T> target, Tile source, int thread) {
  static_assert(sizeof(T) == sizeof(typename Tile::Element), "a copy cannot change the size of an element");
  constexpr int piece_columns = Bytes / sizeof(T);
  using Piece = Vector<T, piece_columns>;
  const auto whole = [](Shared place, T* address) {
    store_global(reinterpret_cast<Piece*>(address), load_shared<Piece>(place));
  };
  detail::for_each_copy<Threads, Bytes>(source, target, thread, whole, [&](int row, int column) {
    const int count = target.inside(row, column, piece_columns);
    if (count == piece_columns) {
      whole(source.at(row, column), target.at(row, column));
    } else if constexpr (piece_columns > 1) {
      TEGULA_NO_UNROLL
      for (int i = column; i < column + count; ++i) store_global(target.at(row, i), load_shared<T>(source.at(row, i)));
    }
  });
}

}  // namespace tegula::tile
