// What the GPU kernels share: conversions of packets in registers, and the launch.
#pragma once

#include "tegula/tile/packet.h"

#include "layout/problem.h"

namespace tegula::layout {

using tile::Packet;

template <int Count>
using Floats = std::array<float, size_t{Count}>;

/// The first `Count` values of a packet, whose format has `Width` bits.
template <int Width, int Count, class Codes>
TEGULA_DEVICE Floats<Count> decode(Format format, const Codes& packet) {
  return with_format<Width>(format, [&]<class T>(T /*type*/) {
    Floats<Count> values;
    TEGULA_UNROLL
    for (int i = 0; i < Count; i += 2) {
      FloatPair pair;
      if constexpr (Width == 32) {
        pair = {std::bit_cast<float>(packet[i]), std::bit_cast<float>(packet[i + 1])};
      } else {
        pair = unpack<T>(packet[i * Width / 32] >> (i * Width % 32));
      }
      values[i] = pair.first;
      values[i + 1] = pair.second;
    }
    return values;
  });
}

template <int Width, int Count>
TEGULA_DEVICE Packet<Width * Count / 8> encode(Format format, const Floats<Count>& values) {
  return with_format<Width>(format, [&]<class T>(T /*type*/) {
    if constexpr (Width == 32) {
      return tile::join_elements<4, Count>([&](int i) { return std::bit_cast<uint32_t>(with_plain_nan(values[i])); });
    } else {
      return tile::join_elements<Width / 4, Count / 2>(
          [&](int i) { return pack<T>(values[2 * i], values[2 * i + 1]); });
    }
  });
}

/// From elements of `From` bytes to elements of `To` bytes.
template <int From, int To>
struct Conversion {
  Format from;
  Format to;

  template <int Words>
  TEGULA_DEVICE Packet<4 * Words / From * To> operator()(const tile::Vector<uint32_t, Words>& packet) const {
    constexpr int count = 4 * Words / From;
    if constexpr (From == To) {
      if (From == 4 || from == to) return packet;
    }
    return encode<8 * To, count>(to, decode<8 * From, count>(from, packet));
  }
};

/// Calls `body.operator()<From, To>()` with the sizes of a copy's elements.
template <class Body>
void with_sizes(const Copy& copy, Body&& body) {
  with_size(copy.from_size,
            [&]<int From>() { with_size(copy.to_size, [&]<int To>() { body.template operator()<From, To>(); }); });
}

TEGULA_HOST_DEVICE tile::Extent extent_of(const Memory& memory) { return {memory.begin, memory.end}; }

/// Every kernel calls this before it touches global memory. Its blocks may have started while the grid before it
/// drained, and those of the next grid may do the same.
TEGULA_DEVICE void follow_previous_grid() {
  tile::allow_next_grid();
  tile::wait_for_previous_grid();
}

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, int shared_bytes, const Resources& resources) {
  tile::launch(kernel,
               {.blocks = blocks, .shared_bytes = shared_bytes, .stream = resources.stream, .overlap_previous = true});
}

}  // namespace tegula::layout
