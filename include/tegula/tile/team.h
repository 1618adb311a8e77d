// Teams of neighbouring threads, whose size is a power of two that is chosen at run time.
#pragma once

#include "tegula/tile/shared.h"
#include "tegula/tile/warp.h"

namespace tegula::tile {

/// Combines the values of each team of `size` lanes, up to a whole warp, and gives all of its members the result.
/// Every lane of the warp calls it, with the same size.
template <class T, class Combine>
TEGULA_DEVICE T reduce_neighbours(T value, int size, Combine combine) {
  TEGULA_UNROLL
  for (int bit = 1; bit < warp_size; bit *= 2) {
    if (bit < size) value = combine(value, shuffle_xor(value, bit));
  }
  return value;
}

/// The same for teams up to a whole block, all of whose threads call it. Teams of several warps use one entry of
/// `scratch` for each warp of the block, and one block barrier; a second call needs another barrier before it.
template <class T, class Combine>
TEGULA_DEVICE T reduce_team(T value, int size, SharedArray<T> scratch, Combine combine) {
  value = reduce_neighbours(value, size, combine);
  if (size <= warp_size) return value;

  if (lane_index() == 0) scratch.store(thread_index() / warp_size, value);
  sync_block();
  const int first = (thread_index() & -size) / warp_size;
  value = scratch.load(first);
  TEGULA_NO_UNROLL
  for (int warp = 1; warp < size / warp_size; ++warp) value = combine(value, scratch.load(first + warp));
  return value;
}

}  // namespace tegula::tile
