// Which lane holds which element on AMD's CDNA and its relatives, and what else differs among those chips.
#pragma once

#include "tegula/math/qualifiers.h"

namespace tegula::tile::arch {

/// The map of MFMA's two 16-bit factors. `NvidiaLanes` says what each member means.
struct CdnaLanes {
  static constexpr int warp_size = 64;
  static constexpr int strip_rows = 16;
  static constexpr int row_slots = 1;
  static constexpr int column_group = 16;
  static constexpr int column_run = 4;

  static constexpr int row_peers = 0b110000;
  static constexpr int column_peers = 0b001111;

  TEGULA_HOST_DEVICE static constexpr int row(int lane, int /*slot*/) { return lane & 15; }
  TEGULA_HOST_DEVICE static constexpr int column(int lane, int slot) {
    return 4 * (lane >> 4) + 16 * (slot / 4) + slot % 4;
  }
  TEGULA_HOST_DEVICE static constexpr int index(int /*row_slot*/, int column_slot) { return column_slot; }
};

/// Where MFMA leaves a 16 x 16 result. Element i of lane l lies at l % 16 on one axis, and on the other at
/// `group_step * (l / 16) + element_step * i`.
struct SumMap {
  bool lanes_are_rows;
  int group_step;
  int element_step;
};

constexpr SumMap amd_sums{.lanes_are_rows = false, .group_step = 4, .element_step = 1};
constexpr SumMap hygon_sums{.lanes_are_rows = true, .group_step = 1, .element_step = 4};

struct Chip {
  const char* name;
  int shared_bytes;
  int direct_bytes;  ///< The most that a lane loads straight to shared memory.
  bool has_transposing_load;
  SumMap sums;
};

constexpr Chip gfx90a{"gfx90a", 64 * 1024, 4, false, amd_sums};
constexpr Chip gfx942{"gfx942", 64 * 1024, 4, false, amd_sums};
constexpr Chip gfx950{"gfx950", 160 * 1024, 16, true, amd_sums};
constexpr Chip hygon{"hygon", 64 * 1024, 4, false, hygon_sums};

}  // namespace tegula::tile::arch
