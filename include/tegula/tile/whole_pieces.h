// `load_async` and `store` for a loop that goes down windows whose width is a multiple of 16 bytes. No piece is cut, so
// these have no branch, and take as long at a window's edge as inside it.
#pragma once

#include "tegula/tile/copy.h"
#include "tegula/tile/kept.h"

namespace tegula::tile {

/// For windows that change from one copy to the next.
template <int Threads, class Tile, class T>
TEGULA_DEVICE void load_whole_pieces(Tile target, Window<T> source, int thread) {
#if TEGULA_CDNA
  load_async<Threads>(target, source, thread);
#else
  constexpr unsigned row_threads = Tile::swizzle_bytes / 16;
  constexpr int down = Threads / row_threads;
  static_assert(Tile::rows % down == 0 && down % 8 == 0, "threads must share rows evenly, eight at a time");
  const unsigned own = static_cast<unsigned>(thread) % Threads;
  const auto row = static_cast<int>(own / row_threads);
  const auto column = static_cast<int>(own % row_threads * (16 / sizeof(T)));
  const Shared place = target.at(row, column);
  T* address = source.at(row, column);
  TEGULA_UNROLL
  for (int top = 0; top < Tile::rows; top += down, address += down * source.row_stride) {
    TEGULA_UNROLL
    for (int left = 0; left < Tile::columns; left += Tile::panel_columns) {
      const int rows = column < source.columns - left ? source.rows - row : 0;
      copy_async<16>(place + Tile::offset(top, left), address + left, top < rows ? 16 : 0);
    }
  }
#endif
}

/// One thread's pieces of a tile, and of any other that lies a multiple of its swizzle's bytes `further` on. A copy
/// takes the thread's `position` in a window that has so many `rows` left, and moves it on by the tile's rows.
template <int Threads, class Tile>
class WholePieces {
  using T = typename Tile::Element;

 public:
  /// Whole warps call this. The windows have so many columns.
  TEGULA_DEVICE WholePieces(Tile tile, int columns, int thread)
      : thread_(static_cast<unsigned>(thread) % Threads), columns_(columns), place_(kept(tile.at(row(), column()))) {
    TEGULA_UNROLL
    for (int i = 0; i < spans; ++i) top_[i] = kept(column() + i * span < columns ? row() : nowhere);
  }

  [[nodiscard]] TEGULA_DEVICE T* position(T* corner, int64_t row_stride) const {
    return corner + row() * row_stride + column();
  }

  TEGULA_DEVICE void load_async(int further, T*& position, int64_t row_stride, int rows) const {
#if TEGULA_CDNA
    const Tile target{place_ + (further - Tile::offset(row(), column()))};
    const Window<T> source{position - row() * row_stride - column(), row_stride, rows, columns_};
    tile::load_async<Threads>(target, source, static_cast<int>(thread_));
    position += Tile::rows * row_stride;
#else
    for_each(position, row_stride, rows, [&](int i, T* address, bool is_inside) {
      copy_async<16>(place(further, i), address, is_inside ? 16 : 0);
    });
#endif
  }

  TEGULA_DEVICE void store(int further, T*& position, int64_t row_stride, int rows) const {
    using Piece = Vector<uint32_t, 4>;
    Piece pieces[turns * spans];
    TEGULA_UNROLL
    for (int i = 0; i < turns * spans; ++i) pieces[i] = load_shared<Piece>(place(further, i));
    sync_warp();  // Keeps the loads together, and lets the warp refill the tile.
    for_each(position, row_stride, rows, [&](int i, T* address, bool is_inside) {
      if (is_inside) store_global(reinterpret_cast<Piece*>(address), pieces[i]);
    });
  }

 private:
  // A thread takes the same piece of each panel, so that it has few rows.
  static constexpr int span = Tile::panel_columns;
  static constexpr int spans = Tile::columns / span;
  static constexpr unsigned row_threads = Tile::swizzle_bytes / 16;
  static constexpr int down = Threads / row_threads;
  static constexpr int turns = Tile::rows / down;
  static constexpr int nowhere = INT32_MAX;
  static_assert(Tile::rows % down == 0 && (down % 8 == 0 || 8 % down == 0), "threads must share rows evenly");

  [[nodiscard]] TEGULA_DEVICE int row() const { return static_cast<int>(thread_ / row_threads); }
  [[nodiscard]] TEGULA_DEVICE int column() const { return static_cast<int>(thread_ % row_threads * (16 / sizeof(T))); }

  [[nodiscard]] TEGULA_DEVICE Shared place(int further, int piece) const {
    return detail::moved<Tile>(place_ + further, piece / spans * down, piece % spans * span);
  }

  template <class Visit>
  TEGULA_DEVICE void for_each(T*& position, int64_t row_stride, int rows, Visit visit) const {
    TEGULA_UNROLL
    for (int top = 0; top < Tile::rows; top += down, position += down * row_stride) {
      TEGULA_UNROLL
      for (int i = 0; i < spans; ++i) {
        visit(top / down * spans + i, position + i * span, top_[i] < rows - top);
      }
    }
  }

  unsigned thread_;
  int columns_;
  Shared place_;
  int top_[spans];  ///< The thread's first row, where its piece of a panel lies inside the windows.
};

}  // namespace tegula::tile
