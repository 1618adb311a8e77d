// Where things lie in the general scan's shared memory: one or two stages, each with all that belongs to a chunk, and
// then the weights.
#pragma once

#include "ssd/general/weights.h"

namespace tegula::ssd::general {

using MaskTile = tile::SharedTile<bf16, square, square>;
constexpr int mask_square_bytes = exact_terms * MaskTile::bytes;
constexpr int mask_bytes = MaskSquare::count * mask_square_bytes;

struct Stages {
  int count;
  int heads;  ///< The most that a block's strands lie in.
  int stage_bytes;

  Stages(int size, int channels, int count, int heads)
      : count(count),
        heads(heads),
        stage_bytes(round_up(
            2 * chunk * static_cast<int>(exact_terms * size * sizeof(bf16) + strands * channels * sizeof(float)) +
                heads * mask_bytes,
            1024)) {}

  [[nodiscard]] int bytes() const { return count * stage_bytes + heads * Weights::bytes; }

  /// From the first stage to a chunk's.
  [[nodiscard]] TEGULA_DEVICE int offset(Moment now) const { return (now.chunks() & (count - 1)) * stage_bytes; }

  /// `head` counts within the block.
  [[nodiscard]] TEGULA_DEVICE Weights weights(int head, Moment now) const {
    return Weights{tile::shared_memory() + (count * stage_bytes + head * Weights::bytes)}.from(now.done);
  }
};

/// The tiles of the first stage.
template <int Size, int Channels>
struct Tiles {
  using Group = tile::SharedTile<bf16, chunk, exact_terms * Size>;
  using Own = tile::SharedTile<float, chunk, Channels>;

  TEGULA_DEVICE static Group b() { return {tile::shared_memory()}; }
  TEGULA_DEVICE static Group c() { return {b().base + Group::bytes}; }
  TEGULA_DEVICE static Own x(int strand) { return {c().base + (Group::bytes + 2 * strand * Own::bytes)}; }

  /// Where a holder leaves its state times C^T.
  TEGULA_DEVICE static Own readout(int strand) { return {x(strand).base + Own::bytes}; }

  TEGULA_DEVICE static MaskTile mask(int head, int which) {
    return {x(strands).base + (head * mask_bytes + which * mask_square_bytes)};
  }
};

}  // namespace tegula::ssd::general
