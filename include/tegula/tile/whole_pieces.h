// `load_async` and `store` for a window whose width is a multiple of 16 bytes. No piece is cut, so these have no
// branch, and take as long at a window's edge as inside it.
#pragma once

#include "tegula/tile/copy.h"

namespace tegula::tile {
namespace detail {

// Calls `visit(place, address, is_inside)` for each of this thread's pieces.
template <int Threads, class Tile, class T, class Visit>
TEGULA_DEVICE void for_each_whole_piece(Tile tile, Window<T> window, int thread, Visit visit) {
  static_assert(sizeof(T) == sizeof(typename Tile::Element), "a copy cannot change the size of an element");
  constexpr unsigned row_pieces = Tile::columns * sizeof(T) / 16;
  constexpr int down = Threads / row_pieces;
  static_assert(Threads % row_pieces == 0 && Tile::rows % down == 0, "threads must share a tile's rows evenly");
  const unsigned own = static_cast<unsigned>(thread) % Threads;
  const auto row = static_cast<int>(own / row_pieces);
  const auto column = static_cast<int>(own % row_pieces * (16 / sizeof(T)));
  const int rows = column < window.columns ? window.rows - row : 0;
  T* address = window.at(row, column);
  TEGULA_UNROLL
  for (int top = 0; top < Tile::rows; top += down, address += down * window.row_stride) {
    // Steps of 8 rows keep the swizzle.
    visit(tile.at(row + top % 8, column) + (top - top % 8) * Tile::swizzle_bytes, address, top < rows);
  }
}

}  // namespace detail

template <int Threads, class Tile, class T>
TEGULA_DEVICE void load_pieces_async(Tile target, Window<T> source, int thread) {
#if TEGULA_CDNA
  load_async<Threads>(target, source, thread);
#else
  detail::for_each_whole_piece<Threads>(target, source, thread, [](Shared place, T* address, bool is_inside) {
    copy_async<16>(place, address, is_inside ? 16 : 0);
  });
#endif
}

template <int Threads, class Tile, class T>
TEGULA_DEVICE void store_pieces(Window<T> target, Tile source, int thread) {
  using Piece = Vector<uint32_t, 4>;
  detail::for_each_whole_piece<Threads>(source, target, thread, [](Shared place, T* address, bool is_inside) {
    const auto piece = load_shared<Piece>(place);
    if (is_inside) store_global(reinterpret_cast<Piece*>(address), piece);
  });
}

}  // namespace tegula::tile
