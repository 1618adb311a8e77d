// Tiles whose rows lie anywhere in global memory.
#pragma once

#include <bit>

#include "tegula/tile/copy.h"
#include "tegula/tile/kept.h"

namespace tegula::tile {

/// One thread's part in loading the columns from `first` up to `end` of some rows, with zeros past them. Both are
/// multiples of `Bytes`.
template <int Threads, class Tile, int Bytes = 16, int Fetch = 128>
class Gather {
  static constexpr int size = sizeof(typename Tile::Element);

 public:
  Gather() = default;

#if TEGULA_CDNA
  TEGULA_DEVICE Gather(Tile target, int first, int end, int thread)
      : place_(target.base), top_(thread), column_(first), left_(end - first) {}

  template <class RowAt>
  TEGULA_DEVICE void start(RowAt row_at, int further = 0) const {
    const auto moved = [&](int row) {
      const auto* own = row_at(row);
      return own != nullptr ? own + column_ : own;
    };
    detail::gather_direct<Threads, Bytes>(Tile{place_ + further}, moved, left_, top_);
  }
#else
  TEGULA_DEVICE Gather(Tile target, int first, int end, int thread) {
    const unsigned own = static_cast<unsigned>(thread) % Threads;
    const auto column = static_cast<int>(own % row_threads * (Bytes / size));
    top_ = static_cast<int>(arch::opaque({own / row_threads}).address);  // So that steps become offsets.
    place_ = target.at(top_, column);
    column_ = first + column;
    left_ = end - column_;
  }

  /// `row_at(row)` points to a row, or is null for a row of zeros. Only some lanes may call it, so it has no shuffles.
  /// The tile may lie a multiple of its swizzle's bytes `further` on.
  template <class RowAt>
  TEGULA_DEVICE void start(RowAt row_at, int further = 0) const {
    static_assert(sizeof(*row_at(0)) == size, "a copy cannot change the size of an element");
    uintptr_t rows[Tile::rows / step];
    TEGULA_UNROLL
    for (int turn = 0; turn < Tile::rows / step; ++turn)
      rows[turn] = reinterpret_cast<uintptr_t>(row_at(top_ + turn * step));
    TEGULA_UNROLL
    for (int turn = 0; turn < Tile::rows / step; ++turn) {
      const uintptr_t source = rows[turn] + static_cast<unsigned>(column_) * size;
      TEGULA_UNROLL
      for (int left = 0; left < Tile::columns; left += span) {
        copy_async<Bytes, Fetch>(detail::moved<Tile>(place_ + further, turn * step, left),
                                 std::bit_cast<const void*>(source + left * size),
                                 rows[turn] != 0 && left < left_ ? Bytes : 0);
      }
    }
  }
#endif

  /// For a loop that starts it again and again. Whole warps call this.
  [[nodiscard]] TEGULA_DEVICE Gather kept() const {
    Gather same;
    same.place_ = tile::kept(place_);
    same.top_ = tile::kept(top_);
    same.column_ = tile::kept(column_);
    same.left_ = tile::kept(left_);
    return same;
  }

 private:
#if !TEGULA_CDNA
  // A thread looks a row up once, and takes the same piece of each 128 bytes of it.
  static constexpr int span = Tile::columns * size % 128 == 0 ? 128 / size : Tile::columns;
  static constexpr unsigned row_threads = span * size / Bytes;
  static constexpr int step = Threads / row_threads;
  static_assert(Threads % row_threads == 0 && Tile::rows % step == 0, "threads must cover a tile in whole rows");
  static_assert(8 % step == 0 || step % 8 == 0, "the rows that threads take at once must fit the swizzle's eight");
#endif

  Shared place_{};
  int top_ = 0;
  int column_ = 0;
  int left_ = 0;  ///< Columns from this thread's first to the end.
};

template <int Threads, int Bytes = 16, int Fetch = 128, class Tile, class RowAt>
TEGULA_DEVICE void gather_async(Tile target, RowAt row_at, int first, int end, int thread) {
  Gather<Threads, Tile, Bytes, Fetch>(target, first, end, thread).start(row_at);
}

}  // namespace tegula::tile
