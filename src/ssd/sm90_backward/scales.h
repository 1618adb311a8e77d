// How float16 keeps its range in the backward pass; see range.h. The scales are powers of two:
//
//   S, dS          one for each slab of a run, from its largest value
//   dots, ddots    one for each run, likewise
//   dB, dC         one for each run, from a bound on the factors that its slabs will add to them
//
// No scale spans two sequences, and none that spans heads has a say in a head's own dx or ddt.
#pragma once

#include "tegula/math/split_factor.h"
#include "tegula/math/words.h"

#include "ssd/range.h"
#include "ssd/sm90_backward/frames.h"

namespace tegula::ssd::sm90::backward {

/// Factors are scaled to below 2^14, and states to below 2^4. A state's partner in a product shares its scale with a
/// partner of B or C, so the two cannot be too far apart.
constexpr int factor_bits = 14;
constexpr int state_bits = 4;

/// Infinity gives NaN, since under any finite scale the values beside it would vanish unnoticed.
template <int Bits>
TEGULA_DEVICE float scale_or_nan(float magnitude) {
  return scale_for<Bits>(magnitude) + 0 * magnitude;
}

/// What the sums of a run are divided by.
struct alignas(16) RunScales {
  float group[2];  ///< dB and dC
  float dots;      ///< And with them dx, before its step, and the `TokenSums`.
};

/// Like a `SplitFactor`, for factors that need not fit float16.
struct WideFactor {
  float first;
  float second;

  TEGULA_DEVICE static WideFactor of(float first, float second) { return {first, second}; }

  [[nodiscard]] TEGULA_DEVICE uint32_t times(uint32_t values) const {
    const FloatPair pair = unpack<f16>(values);
    return pack<f16>(pair.first * first, pair.second * second);
  }
};

template <Half T>
using PairFactor = std::conditional_t<needs_scaling<T>, WideFactor, SplitFactor<T>>;

/// The largest of a value over `Warps` neighbouring warps. They meet between `offer` and `largest`.
template <int Warps>
struct Peak {
  static constexpr int bytes = Warps * sizeof(float);

  Shared base;

  TEGULA_DEVICE void offer(float value) const {
    value = reduce_lanes(value, Max{});
    if (lane_index() == 0) SharedArray<float>{base}.store(thread_index() / warp_size % Warps, value);
  }

  [[nodiscard]] TEGULA_DEVICE float largest() const {
    float result = 0;
    TEGULA_UNROLL
    for (int byte = 0; byte < bytes; byte += 16) {
      const auto four = load_shared<Vector<float, 4>>(base + byte);
      result = fmaxf(result, fmaxf(fmaxf(four[0], four[1]), fmaxf(four[2], four[3])));
    }
    return result;
  }
};

/// The largest magnitude among this lane's elements of a tile that pass `counts(row, column)`.
template <int Columns, class Counts>
TEGULA_DEVICE float largest_held(const Accumulator<half_tokens, Columns, warpgroup_warps>& tile, Counts counts) {
  float chains[4] = {};
  tile.for_each([&](Row row, Column column) {
    float& chain = chains[tile.index(row, column) % 4];
    if (counts(row, column)) chain = fmaxf(chain, fabsf(tile(row, column)));
  });
  return fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
}

template <int Columns>
TEGULA_DEVICE float largest_held(const Accumulator<half_tokens, Columns, warpgroup_warps>& tile) {
  return largest_held(tile, [](Row, Column) { return true; });
}

/// A warp finds the largest magnitude in a tile.
TEGULA_DEVICE float largest_in(FrameTile<f16> tile) {
  using Piece = Vector<uint32_t, 4>;
  Piece peaks = {};  // Magnitudes of float16 have the order of their bits, as do those of bfloat16.
  TEGULA_UNROLL
  for (int byte = 0; byte < FrameTile<f16>::bytes; byte += warp_size * sizeof(Piece)) {
    const auto piece = load_shared<Piece>(tile.base + lane_index() * int{sizeof(Piece)} + byte);
    TEGULA_UNROLL
    for (int i = 0; i < 4; ++i) peaks[i] = larger_magnitudes(peaks[i], piece[i]);
  }
  const FloatPair pair =
      unpack<f16>(larger_magnitudes(larger_magnitudes(peaks[0], peaks[1]), larger_magnitudes(peaks[2], peaks[3])));
  return reduce_lanes(fmaxf(fabsf(pair.first), fabsf(pair.second)), Max{});
}

TEGULA_DEVICE float largest_in(LaneTokens values) {
  return reduce_lanes(fmaxf(fmaxf(fabsf(values[0]), fabsf(values[1])), fmaxf(fabsf(values[2]), fabsf(values[3]))),
                      Max{});
}

}  // namespace tegula::ssd::sm90::backward
