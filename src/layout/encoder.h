// The steps that the GPU's quantizing kernels share.
#pragma once

#include "layout/cells.h"

namespace tegula::layout {

using Values = Floats<thread_share>;

constexpr int scratch_bytes = block_threads / tile::warp_size * sizeof(int32_t);

/// A single pass chooses scales and encodes. Measuring only gathers largest magnitudes; applying reads the scales.
enum class Pass : uint8_t { single, measure, apply };

template <size_t Count>
TEGULA_DEVICE int32_t largest_of(const std::array<float, Count>& values, int32_t largest) {
  TEGULA_UNROLL
  for (const float value : values) largest = larger_magnitude(largest, value);
  return largest;
}

/// What a kernel does with values that it has read.
struct Encoder {
  std::byte* codes;
  Format format;
  Scales scales;  ///< In the measuring pass, these are the largest magnitudes.
  Pass pass;

  Encoder(const Scaled& problem, Pass pass)
      : codes(problem.codes.origin), format(problem.code_format), scales(problem.scales), pass(pass) {}

  /// The scale for values whose largest magnitude is known. One thread among those that share it is the `leader`.
  [[nodiscard]] TEGULA_DEVICE float settle(int64_t offset, int32_t largest, bool leader) const {
    if (pass == Pass::single) return scales.choose(offset, largest, leader);
    if (pass == Pass::apply) return scales.read(offset);
    if (leader) {
      tile::Atomic<int32_t>(*reinterpret_cast<int32_t*>(scales.data + offset))
          .fetch_max(largest, tile::memory_order_relaxed);
    }
    return 1;
  }

  /// Calls `store(packet, bytes)` with the codes of the values, of which `count` are meant.
  template <class Store>
  TEGULA_DEVICE void encode_with(Values values, int count, Unscale unscale, Store store) const {
    TEGULA_UNROLL
    for (float& value : values) value = unscale(value);
    if (width(format) == 8) {
      store(encode<8, thread_share>(format, values), count);
    } else {
      store(encode<4, thread_share>(format, values), count / 2);
    }
  }

  TEGULA_DEVICE void store_aligned(int64_t offset, const Values& values, Unscale unscale) const {
    encode_with(values, thread_share, unscale, [&](auto packet, int /*bytes*/) {
      tile::store_global(reinterpret_cast<decltype(packet)*>(codes + offset), packet);
    });
  }

  /// The whole warp calls this.
  TEGULA_DEVICE void store(int64_t offset, const Values& values, int count, Unscale unscale) const {
    encode_with(values, count, unscale,
                [&](auto packet, int bytes) { tile::store_packets(codes + offset, packet, bytes); });
  }
};

/// Runs the fastest kernel, on a problem that `Groups` suit. It cannot measure.
void launch_groups(const Scaled& problem, Pass pass, const Resources& resources);

}  // namespace tegula::layout
