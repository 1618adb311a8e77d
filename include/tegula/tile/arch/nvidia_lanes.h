// Which lane holds which element on NVIDIA GPUs. Accumulators and 16-bit operands share this map.
#pragma once

#include "tegula/math/qualifiers.h"

namespace tegula::tile::arch {

/// A warp holds strips of 16 rows. Of a strip, each lane holds the elements at its own rows and columns, which it
/// numbers by slot: row slots 0 and 1, and two column slots in every eight columns.
struct NvidiaLanes {
  static constexpr int warp_size = 32;
  static constexpr int strip_rows = 16;
  static constexpr int row_slots = 2;     ///< In one strip.
  static constexpr int column_group = 8;  ///< Columns come in groups of this many,
  static constexpr int column_run = 2;    ///< of which a lane holds this many neighbours.

  /// Lanes whose numbers differ only in the bits of `row_peers` hold the same rows; likewise for columns.
  static constexpr int row_peers = 0b00011;
  static constexpr int column_peers = 0b11100;

  TEGULA_HOST_DEVICE static constexpr int row(int lane, int slot) { return (lane >> 2) + 8 * slot; }
  TEGULA_HOST_DEVICE static constexpr int column(int lane, int slot) {
    return 2 * (lane & 3) + 8 * (slot / 2) + slot % 2;
  }

  /// The position among a lane's elements of the strip, in the order that matrix instructions take them.
  TEGULA_HOST_DEVICE static constexpr int index(int row_slot, int column_slot) {
    return 4 * (column_slot / 2) + 2 * row_slot + column_slot % 2;
  }
};

}  // namespace tegula::tile::arch
