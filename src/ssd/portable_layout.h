// A block of the portable scan, and where things lie in its shared memory.
#pragma once

#include "ssd/portable_weights.h"

namespace tegula::ssd::portable {

/// Each has a strand: some channels of a head. A block's strands are neighbours in a group.
constexpr int warps = 4;
constexpr int block_threads = warps * tile::warp_size;

/// The most heads that a block's strands lie in, if they have 16 or 32 channels.
constexpr int block_heads(int channels) { return channels / square; }

/// What a warp looks up now and then. Registers have no room for it.
struct Notes {
  static constexpr int bytes = 192;

  /// The offset of the first token in each tensor.
  enum Start : uint8_t { of_x, of_z, of_out, of_B, of_C, of_dt };

  tile::SharedArray<float> skips;  ///< D

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<int64_t> starts() const { return {skips.at(32)}; }

  /// A and dt_bias of the head that the warp weighs.
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> rates() const { return skips.from(44); }
};

/// Chunks take turns 0 and 1.
template <class T, int Size, int Channels>
struct Layout {
  static constexpr int heads = block_heads(Channels);

  using GroupTile = tile::SharedTile<T, chunk, Size>;
  using OwnTile = tile::SharedTile<T, chunk, Channels>;
  using MaskTile = tile::SharedTile<T, square, square>;

  int stages;  ///< Of B and C: 1 or 2.
  bool gated;

  [[nodiscard]] TEGULA_HOST_DEVICE int bytes() const { return z_start() + (gated ? warps * OwnTile::bytes : 0); }

  /// Numbers the squares of masks, by their halves of the rows and of the columns.
  TEGULA_DEVICE static int mask_index(int turn, int head, int row, int column) {
    return ((turn * heads + head) * 2 + row) * 2 + column;
  }
  TEGULA_DEVICE static MaskTile mask(int index) { return {at(index * MaskTile::bytes)}; }
  TEGULA_DEVICE static tile::SharedArray<float> mask_units() { return {at(notes_start + warps * Notes::bytes)}; }
  TEGULA_DEVICE static Weights weights(int head) { return {at(weights_start + head * Weights::bytes)}; }
  TEGULA_DEVICE static Notes notes(int warp) { return {at(notes_start + warp * Notes::bytes)}; }

  /// The output replaces x here.
  TEGULA_DEVICE static OwnTile x_tile(int warp, int turn) { return {at(x_start + (2 * warp + turn) * OwnTile::bytes)}; }
  [[nodiscard]] TEGULA_DEVICE OwnTile z_tile(int warp) const { return {at(z_start() + warp * OwnTile::bytes)}; }

  TEGULA_DEVICE static GroupTile b_tile(int stage) { return {at(b_start + stage)}; }
  TEGULA_DEVICE static GroupTile c_tile(int stage) { return {b_tile(stage).base + GroupTile::bytes}; }

  /// A stage is named by its offset, which spares each address a product.
  [[nodiscard]] TEGULA_DEVICE int after(int stage) const { return 2 * (stages - 1) * GroupTile::bytes - stage; }

 private:
  static constexpr int weights_start = 8 * heads * MaskTile::bytes;
  static constexpr int notes_start = weights_start + heads * Weights::bytes;
  static constexpr int x_start = notes_start + 1024;
  static constexpr int b_start = x_start + 2 * warps * OwnTile::bytes;

  TEGULA_DEVICE static tile::Shared at(int offset) { return tile::shared_memory() + offset; }
  [[nodiscard]] TEGULA_HOST_DEVICE int z_start() const { return b_start + 2 * stages * GroupTile::bytes; }
};

}  // namespace tegula::ssd::portable
