// Reductions over the copies of a register vector that leave each total with few lanes, and so need few shuffles.
#pragma once

#include "tegula/tile/registers.h"

namespace tegula::tile {

/// The total that `scatter` leaves with one lane.
struct Scattered {
  float value;
  int index;           ///< Of its row or column.
  bool is_first_copy;  ///< True in one lane of those that get this total.
};

/// The row or column whose total `scatter` leaves with this lane.
template <class Map>
TEGULA_DEVICE int scattered_index() {
  int count = Map::slots;
  int slot = 0;
  TEGULA_UNROLL
  for (int bit = 1; bit < warp_size; bit *= 2) {
    if ((Map::peers & bit) == 0) continue;
    count /= 2;
    slot += (lane_index() & bit) != 0 ? count : 0;
  }
  return Map::at(slot);
}

/// Like `reduce_copies`, where each total is wanted only once. In each exchange a lane gives away half of
/// its values, so the vector's slots are a power of two, and no more than its copies. A caller may keep `index`.
template <class Map, class Combine>
TEGULA_DEVICE Scattered scatter(RegisterVector<Map> parts, Combine combine, int index = scattered_index<Map>()) {
  static_assert(std::has_single_bit(unsigned{Map::slots}) && Map::slots <= 1 << std::popcount(unsigned{Map::peers}),
                "scatter needs a power of two of values a lane, and at least as many lanes with copies");
  int count = Map::slots;
  int copies = 0;
  TEGULA_UNROLL
  for (int bit = 1; bit < warp_size; bit *= 2) {
    if ((Map::peers & bit) == 0) continue;
    if (count == 1) {
      parts.values[0] = combine(parts.values[0], shuffle_xor(parts.values[0], bit));
      copies |= bit;
      continue;
    }
    count /= 2;
    const bool keeps_upper = (index & (Map::at(count) - Map::at(0))) != 0;
    TEGULA_UNROLL
    for (int i = 0; i < Map::slots / 2; ++i) {
      if (i >= count) break;
      const float lower = parts.values[i];
      const float upper = parts.values[i + count];
      parts.values[i] = combine(keeps_upper ? upper : lower, shuffle_xor(keeps_upper ? lower : upper, bit));
    }
  }
  return {parts.values[0], index, (lane_index() & copies) == 0};
}

}  // namespace tegula::tile
