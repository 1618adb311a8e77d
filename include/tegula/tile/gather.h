// Tiles whose rows lie anywhere in global memory.
#pragma once

#include <bit>

#include "tegula/tile/copy.h"

namespace tegula::tile {

/// Starts loading the columns from `first` up to `end` of some rows, with zeros past them. Both are multiples of
/// `Bytes`. `row_at(row)` points to a row, or is null for a row of zeros. Only some lanes may call it, so it has no
/// shuffles.
template <int Threads, int Bytes = 16, int Fetch = 128, class Tile, class RowAt>
TEGULA_DEVICE void gather_async(Tile target, RowAt row_at, int first, int end, int thread) {
  constexpr int size = sizeof(typename Tile::Element);
  static_assert(sizeof(*row_at(0)) == size, "a copy cannot change the size of an element");
#if TEGULA_CDNA
  const auto moved = [&](int row) {
    const auto* start = row_at(row);
    return start != nullptr ? start + first : start;
  };
  detail::gather_direct<Threads, Bytes>(target, moved, end - first, thread);
#else
  // A thread looks a row up once, and takes the same piece of each 128 bytes of it.
  constexpr int span = Tile::columns * size % 128 == 0 ? 128 / size : Tile::columns;
  constexpr unsigned row_threads = span * size / Bytes;
  constexpr int step = Threads / row_threads;
  static_assert(Threads % row_threads == 0 && Tile::rows % step == 0, "threads must cover a tile in whole rows");
  const unsigned own = static_cast<unsigned>(thread) % Threads;
  const auto column = static_cast<int>(own % row_threads * (Bytes / size));
  const auto top = static_cast<int>(arch::opaque({own / row_threads}).address);  // So that steps become offsets.

  uintptr_t rows[Tile::rows / step];
  TEGULA_UNROLL
  for (int turn = 0; turn < Tile::rows / step; ++turn)
    rows[turn] = reinterpret_cast<uintptr_t>(row_at(top + turn * step));
  TEGULA_UNROLL
  for (int turn = 0; turn < Tile::rows / step; ++turn) {
    const uintptr_t source = rows[turn] + static_cast<unsigned>(first + column) * size;
    TEGULA_UNROLL
    for (int left = 0; left < Tile::columns; left += span) {
      const Shared place =
          target.at(top + turn * step, column) + static_cast<int>(target.at(0, left).address - target.base.address);
      const bool inside = rows[turn] != 0 && first + column + left < end;
      copy_async<Bytes, Fetch>(place, std::bit_cast<const void*>(source + left * size), inside ? Bytes : 0);
    }
  }
#endif
}

}  // namespace tegula::tile
