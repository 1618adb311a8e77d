// Where things lie in the portable scan's shared memory.
#pragma once

#include "ssd/portable/weights.h"

namespace tegula::ssd::portable {

/// The most heads that a block's strands lie in, if they have 16 or 32 channels.
constexpr int block_heads(int channels) { return channels / square; }

/// Copies start so many chunks ahead, if shared memory allows.
constexpr int most_stages = 4;

template <class T, int Size, int Channels>
struct Layout {
  static constexpr int heads = block_heads(Channels);

  using GroupTile = tile::SharedTile<T, chunk, Size>;
  using OwnTile = tile::SharedTile<T, chunk, Channels>;
  using MaskTile = tile::SharedTile<T, square, square>;

  int stages;  ///< Of B and C: a power of two.

  /// Of x, and of z, which the output replaces.
  [[nodiscard]] TEGULA_HOST_DEVICE int own_stages() const { return larger(stages, 2); }
  [[nodiscard]] int bytes() const { return own_start + own_stages() * own_stage_bytes + stages * group_stage_bytes; }

  /// From the first tile of their kind to a chunk's.
  [[nodiscard]] TEGULA_DEVICE int group_offset(Moment now) const {
    return (now.chunks() & (stages - 1)) * group_stage_bytes;
  }
  [[nodiscard]] TEGULA_DEVICE int x_offset(Moment now) const {
    return (now.chunks() & (own_stages() - 1)) * own_stage_bytes;
  }
  [[nodiscard]] TEGULA_DEVICE int out_offset(Moment now) const { return x_offset(now) + OwnTile::bytes; }

  TEGULA_DEVICE static int mask_index(int turn, int head, int which) {
    return (turn * heads + head) * MaskSquare::count + which;
  }
  TEGULA_DEVICE static MaskTile mask(int index) { return {at(index * MaskTile::bytes)}; }
  TEGULA_DEVICE static Weights weights(int head) { return {at(weights_start + head * Weights::bytes)}; }
  TEGULA_DEVICE static tile::SharedArray<float> skips(int strand) {
    return tile::SharedArray<float>{at(skips_start)}.from(strand * Channels);
  }
  TEGULA_DEVICE static tile::SharedArray<float> mask_units() { return skips(strands); }

  TEGULA_DEVICE static OwnTile own_tile(int strand) { return {at(own_start + 2 * strand * OwnTile::bytes)}; }
  [[nodiscard]] TEGULA_DEVICE GroupTile b_tile() const { return {at(own_start + own_stages() * own_stage_bytes)}; }
  [[nodiscard]] TEGULA_DEVICE GroupTile c_tile() const { return {b_tile().base + GroupTile::bytes}; }

 private:
  static constexpr int weights_start = 2 * heads * MaskSquare::count * MaskTile::bytes;
  static constexpr int skips_start = weights_start + heads * Weights::bytes;
  static constexpr int own_start = skips_start + 1024;
  static constexpr int own_stage_bytes = 2 * strands * OwnTile::bytes;
  static constexpr int group_stage_bytes = 2 * GroupTile::bytes;

  TEGULA_DEVICE static tile::Shared at(int offset) { return tile::shared_memory() + offset; }
};

}  // namespace tegula::ssd::portable
