// The search of `Runs`, for a GPU kernel in which whole warps walk the runs together.
#pragma once

#include <algorithm>

#include "tegula/tile/warp.h"

namespace tegula::ssd {

/// `SerialSearch` for a whole warp, with several loads in flight in each lane.
struct WarpSearch {
  template <class Test>
  TEGULA_DEVICE int operator()(int begin, int end, Test test) const {
    constexpr int depth = 4;
    for (; begin < end; begin += depth * tile::warp_size) {
      int first = end;
      TEGULA_UNROLL
      for (int i = depth - 1; i >= 0; --i) {
        const int index = std::min(begin + i * tile::warp_size + tile::lane_index(), end - 1);
        if (test(index)) first = index;
      }
      first = tile::reduce_lanes(first, [](int a, int b) { return std::min(a, b); });
      if (first < end) return first;
    }
    return end;
  }
};

}  // namespace tegula::ssd
