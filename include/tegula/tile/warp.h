// Work among the lanes of one warp. Every lane takes part in each function.
#pragma once

#include <bit>
#include <cmath>

#include "tegula/tile/arch/target.h"

namespace tegula::tile {

constexpr int warp_size = Lanes::warp_size;

/// The shuffle tells the compiler that all lanes agree, so branches and addresses built on this are uniform.
TEGULA_DEVICE int warp_index() { return shuffle(thread_index() / warp_size, 0); }

template <class T>
TEGULA_DEVICE T* shuffle_pointer(T* pointer, int lane) {
  return std::bit_cast<T*>(shuffle(std::bit_cast<uintptr_t>(pointer), lane));
}

struct Sum {
  template <class T>
  TEGULA_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

/// On floats, NaN loses to any number.
struct Max {
  TEGULA_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  template <class T>
  TEGULA_DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

/// Combines the values of the lanes whose numbers differ only in the bits of `Peers`. Each of them gets the result.
template <int Peers = warp_size - 1, class T, class Combine>
TEGULA_DEVICE T reduce_lanes(T value, Combine combine) {
  TEGULA_UNROLL
  for (int bit = 1; bit < warp_size; bit *= 2) {
    if ((Peers & bit) != 0) value = combine(value, shuffle_xor(value, bit));
  }
  return value;
}

/// The sum of the values of this lane and all below it.
template <class T>
TEGULA_DEVICE T prefix_sum(T value) {
  TEGULA_UNROLL
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const T below = shuffle_up(value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace tegula::tile
