// Tiles loaded straight to shared memory on CDNA. One instruction fills a stretch of consecutive addresses, a piece for
// each lane, so the swizzle goes on the global side.
#pragma once

#include "tegula/math/integer.h"
#include "tegula/tile/global.h"
#include "tegula/tile/warp.h"

namespace tegula::tile::detail {

/// Deals a tile's stretches to warps, and calls `visit(stretch, row, column)` for this lane's piece of each.
template <int Threads, int Bytes, class Tile, class Visit>
TEGULA_DEVICE void for_each_stretch(Tile tile, int thread, Visit visit) {
  static_assert(Threads % warp_size == 0, "whole warps copy a tile");
  constexpr unsigned size = sizeof(typename Tile::Element);
  constexpr unsigned row_bytes = Tile::panel_columns * size;
  constexpr unsigned panel_bytes = Tile::rows * row_bytes;
  constexpr unsigned per_panel = ceil_div(panel_bytes, warp_size * Bytes);
  tile.base.address = arch::uniform(tile.base.address);
  TEGULA_NO_UNROLL
  for (unsigned index = arch::uniform(static_cast<unsigned>(thread) % Threads / warp_size);
       index < per_panel * (Tile::columns / Tile::panel_columns); index += Threads / warp_size) {
    const unsigned left = index / per_panel * Tile::panel_columns;
    const unsigned start = index % per_panel * warp_size * Bytes;
    const unsigned own = start + lane_index() * Bytes;
    if (own >= panel_bytes) continue;
    // A swizzle undoes itself, so the element that lies at a place is found by looking that place up.
    const Shared panel = tile.at(0, left);
    const unsigned row = own / row_bytes;
    const unsigned swizzled = tile.at(row, left + own % row_bytes / size).address - panel.address;
    visit(panel + start, static_cast<int>(row), static_cast<int>(left + swizzled % row_bytes / size));
  }
}

/// Calls `body.operator()<Bytes>()` with the widest direct load that the chip has and that `Alignment` allows.
template <int Alignment, class Body>
TEGULA_DEVICE void with_direct_bytes(Body body) {
  if constexpr (Alignment == 16) {
    if (arch::chip().direct_bytes == 16) return body.template operator()<16>();
  }
  body.template operator()<4>();
}

template <int Threads, int Alignment, class Tile, class RowAt>
TEGULA_DEVICE void gather_direct(Tile target, RowAt row_at, int columns, int thread) {
  constexpr int size = sizeof(typename Tile::Element);
  with_direct_bytes<Alignment>([&]<int Bytes>() {
    for_each_stretch<Threads, Bytes>(target, thread, [&](Shared stretch, int row, int column) {
      const auto* source = row_at(row);
      const int valid = source == nullptr ? 0 : within(columns - column, 0, Bytes / size) * size;
      if (valid == Bytes) {
        arch::load_direct<Bytes>(stretch, source + column);
      } else {
        copy_async<Bytes>(stretch + lane_index() * Bytes, valid > 0 ? source + column : source, valid);
      }
    });
  });
}

/// The range check gives the zeros. It covers whole pieces only, and 32 bits of offset.
template <int Threads, int Alignment, class Tile, class T>
TEGULA_DEVICE void load_direct(Tile target, Window<T> source, int thread) {
  constexpr int size = sizeof(T);
  if (source.row_stride < 0 || source.row_stride >= INT32_MAX / size / Tile::rows) {
    const auto row_at = [&](int row) { return row < source.rows ? source.at(row, 0) : nullptr; };
    gather_direct<Threads, Alignment>(target, row_at, source.columns, thread);
    return;
  }
  const auto pitch = static_cast<uint32_t>(source.row_stride * size);
  const int rows = smaller(source.rows, Tile::rows);
  const int columns = smaller(source.columns, Tile::columns);
  const T* corner = arch::uniform(source.corner);
  const uint32_t range = arch::uniform(rows > 0 && columns > 0 ? (rows - 1) * pitch + columns * size : 0);
  with_direct_bytes<Alignment>([&]<int Bytes>() {
    for_each_stretch<Threads, Bytes>(target, thread, [&](Shared stretch, int row, int column) {
      const int valid = source.inside(row, column, Bytes / size) * size;
      if (valid % Bytes == 0) {
        arch::load_direct<Bytes>(stretch, corner, range, valid > 0 ? row * pitch + column * size : range);
      } else {
        copy_async<Bytes>(stretch + lane_index() * Bytes, source.at(row, column), valid);
      }
    });
  });
}

}  // namespace tegula::tile::detail
