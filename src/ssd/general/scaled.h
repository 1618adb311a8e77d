// Factors of products that run along the state. Each row of one is divided by a power of two of its own, and becomes
// two float16 terms. That keeps 22 bits of all values down to 2^-17 of the row's largest, and takes three products,
// where bfloat16 terms would take six.
#pragma once

#include "ssd/strands/block.h"
#include "ssd/terms.h"

namespace tegula::ssd::general {

using namespace by_strands;  // NOLINT(google-build-using-namespace)

template <int Rows>
using Scaled = Terms<2, Rows, square, 1, f16>;

/// What a row's magnitude is scaled to. Its values then lie below twice this.
constexpr float full_scale = 0x1p14F;

/// Takes a product of two scaled rows to a multiple of their magnitudes.
constexpr float product_unit = 1 / (full_scale * full_scale);

/// The greatest power of two up to `bound`, or the nearest for which `scale_of` is a normal float.
TEGULA_DEVICE float magnitude_of(float bound) {
  return std::bit_cast<float>(within(std::bit_cast<int>(bound) & 0x7f800000, 15 << 23, 254 << 23));
}

/// full_scale / magnitude
TEGULA_DEVICE float scale_of(float magnitude) {
  return std::bit_cast<float>((268U << 23) - std::bit_cast<uint32_t>(magnitude));
}

/// One block of a shared tile whose rows hold both terms, the second so far `down` and to the `right` of the first.
template <class Kept>
TEGULA_DEVICE Scaled<square> load_scaled(const Kept& tile, int row, int column, int down, int right) {
  Scaled<square> block;
  tile.load(block.terms[0], row, column);
  tile.load(block.terms[1], row + down, column + right);
  return block;
}

}  // namespace tegula::ssd::general
