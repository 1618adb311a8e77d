// Accumulators put aside as they lie in a warp's registers. That takes the fewest and widest accesses, but only an
// accumulator of the same type can take them back.
#pragma once

#include "tegula/tile/registers.h"
#include "tegula/tile/shared.h"

namespace tegula::tile {
namespace detail {

using Quad = Vector<float, 4>;

// Calls `visit(place, values)` for each four of this lane's values. Places count in quads.
template <class Tile, class Visit>
TEGULA_DEVICE void for_each_quad(Tile& tile, Visit visit) {
  constexpr int strip_quads = Tile::strip_elements / 4;
  TEGULA_UNROLL
  for (int i = 0; i < Tile::strips * strip_quads; ++i) {
    visit(i * warp_size + lane_index(), &tile.values[i / strip_quads][i % strip_quads * 4]);
  }
}

TEGULA_DEVICE void put(Shared start, int place, Quad quad) { SharedArray<Quad>{start}.store(place, quad); }
TEGULA_DEVICE void put(float* start, int place, Quad quad) {
  store_global(reinterpret_cast<Quad*>(start) + place, quad);
}
TEGULA_DEVICE Quad take(Shared start, int place) { return SharedArray<Quad>{start}.load(place); }
TEGULA_DEVICE Quad take(const float* start, int place) {
  return load_global(reinterpret_cast<const Quad*>(start) + place);
}

}  // namespace detail

/// `target` is a `Shared` or a global `float*`, aligned to 16 bytes, with room for Rows x Columns floats.
template <class Address, int Rows, int Columns>
TEGULA_DEVICE void stash(Address target, const Accumulator<Rows, Columns>& source) {
  detail::for_each_quad(source, [&](int place, const float* values) {
    detail::put(target, place, {{values[0], values[1], values[2], values[3]}});
  });
}

template <int Rows, int Columns, class Address>
TEGULA_DEVICE void unstash(Accumulator<Rows, Columns>& target, Address source) {
  detail::for_each_quad(target, [&](int place, float* values) {
    const detail::Quad quad = detail::take(source, place);
    TEGULA_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = quad[i];
  });
}

}  // namespace tegula::tile
