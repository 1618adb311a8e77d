// Compile-time maps from a tile to the threads, warps or lanes that share its work.
#pragma once

#include <cstdint>

#include "tegula/math/qualifiers.h"

namespace tegula::tile {

/// Where neighbouring workers lie: along a row, or down a column.
enum class Major : uint8_t { row, column };

/// Cuts a tile into pieces and deals them in turn to `Workers` threads, lanes or warps. A map to warps whose pieces
/// are tiles of a map to lanes gives each warp a block of its own.
template <int Rows, int Columns, int Workers, int PieceRows = 1, int PieceColumns = 1, Major Order = Major::row>
struct TileMap {
  static_assert(Rows > 0 && Columns > 0 && Workers > 0, "a map needs a tile that is not empty, and a worker");
  static_assert(PieceRows > 0 && PieceColumns > 0 && Rows % PieceRows == 0 && Columns % PieceColumns == 0,
                "pieces must divide a tile's rows and columns");

  static constexpr int pieces = Rows / PieceRows * (Columns / PieceColumns);
  static constexpr int turns = (pieces + Workers - 1) / Workers;  ///< The most pieces that one worker gets.

  /// Calls `visit(row, column, turn)` for the corner of each piece of `worker`, which counts modulo `Workers`. `turn`
  /// is a constant once loops are unrolled, so it can index registers.
  template <class Visit>
  TEGULA_DEVICE static void for_each(int worker, Visit visit) {
    constexpr unsigned line = Order == Major::row ? Columns / PieceColumns : Rows / PieceRows;
    const unsigned own = static_cast<unsigned>(worker) % Workers;
    TEGULA_UNROLL
    for (int turn = 0; turn < turns; ++turn) {
      const unsigned piece = turn * Workers + own;
      if (pieces % Workers != 0 && piece >= pieces) break;
      const auto along = static_cast<int>(piece % line);
      const auto across = static_cast<int>(piece / line);
      if constexpr (Order == Major::row) {
        visit(across * PieceRows, along * PieceColumns, turn);
      } else {
        visit(along * PieceRows, across * PieceColumns, turn);
      }
    }
  }
};

}  // namespace tegula::tile
