// Shared tiles taken a few strips of 16 columns at a time, for NVIDIA kernels.
#pragma once

#include "tegula/tile/registers.h"
#include "tegula/tile/shared.h"

namespace tegula::tile {

/// A tile of 64 columns under the 128-byte swizzle, as strips of 16 columns whose rows are dealt to warps. `load` and
/// `store` of fragments keep an address for each strip; this keeps one for all, and takes an instruction more for each.
template <Half T, int Rows>
class Strips {
 public:
  static constexpr int warps = Rows / Lanes::strip_rows;
  using Strip = Operand<T, Rows, 16, warps>;

  template <int PanelRows>
  TEGULA_DEVICE explicit Strips(SharedTile<T, Rows, 64, 128, PanelRows> tile)
      : first_(arch::opaque(tile.at(Strip::Rows::strip_start(0) + lane_index() % 16, lane_index() / 16 * 8))) {}

  [[nodiscard]] TEGULA_DEVICE Strip load(int index) const {
    Strip strip;
    arch::load_matrices<false>(strip.values[0], at(index));
    return strip;
  }

  TEGULA_DEVICE void store(int index, const Strip& strip) const {
    arch::store_matrices<false, 4>(at(index), strip.values[0]);
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Shared at(int index) const { return {first_.address ^ index * 16 * unsigned{sizeof(T)}}; }

  Shared first_;
};

}  // namespace tegula::tile
