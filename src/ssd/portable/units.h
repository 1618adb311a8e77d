// The powers of two of range.h, for what one warp rounds. In bfloat16 they are all 1.
#pragma once

#include "ssd/range.h"
#include "ssd/strands/block.h"

namespace tegula::ssd::portable {

/// What values are divided by before they are rounded to T. `each(visit)` visits this lane's, which count in `unit`.
template <class T, class Each>
TEGULA_DEVICE float unit_for(Each each, float unit = 1) {
  if constexpr (needs_scaling<T>) {
    float most = 0;
    each([&](Row, Column, float value) { most = fmaxf(most, fabsf(value)); });
    return scale_for<15>(tile::reduce_lanes(most, tile::Max{}) * unit);
  } else {
    return 1;
  }
}

template <class T>
TEGULA_DEVICE float inverse_unit(float unit) {
  return needs_scaling<T> ? inverse_of_scale(unit) : 1;
}

}  // namespace tegula::ssd::portable
