// How a block of the portable kernel is laid out. It takes 16 keys a step, and each of its four warps a slice of their
// columns: 128 of the latent part and 16 of the RoPE part. A warp copies, converts and multiplies its slice alone, so
// the block meets only once a step, to add up the scores.
#pragma once

#include "mla/split.h"

namespace tegula::mla::gpu {

using namespace tile;

constexpr int warps = 4;
constexpr int step_keys = 16;
constexpr int strip_rows = 16;
constexpr int latent_columns = 128;
constexpr int rope_columns = 16;
constexpr int slice_columns = latent_columns + rope_columns;

/// Addresses are looked up for this many keys at once, by a thread each.
constexpr int batch_keys = 128;
constexpr int batch_steps = batch_keys / step_keys;

/// The columns that a block holds at a time.
constexpr int window_latent = warps * latent_columns;
constexpr int window_rope = warps * rope_columns;

/// How keys get from the cache into products.
enum class Reading : uint8_t {
  staged,   ///< Copied asynchronously, and if they are quantized, converted into a slice.
  direct,   ///< Copied likewise, and converted as each product loads them. Only e4m3 to float16 is cheap enough.
  general,  ///< Element by element, at any width and alignment.
};

/// A warp's columns of 16 keys or queries.
template <class T>
struct Slice {
  using Latent = SharedTile<T, step_keys, latent_columns>;
  using Rope = SharedTile<T, step_keys, rope_columns>;
  static constexpr int bytes = Latent::bytes + Rope::bytes;

  /// A lane keeps to one row, of which it takes runs of 8 columns.
  static constexpr int run = 8;
  using Runs = TileMap<step_keys, slice_columns, warp_size, 1, run, Major::column>;

  Shared base;

  [[nodiscard]] TEGULA_DEVICE Latent latent() const { return {base}; }
  [[nodiscard]] TEGULA_DEVICE Rope rope() const { return {base + Latent::bytes}; }
  [[nodiscard]] TEGULA_DEVICE Shared at(int row, int column) const {
    return column < latent_columns ? latent().at(row, column) : rope().at(row, column - latent_columns);
  }

  /// Where one half of a run lies, when each 32 columns are dealt to two blocks.
  [[nodiscard]] TEGULA_DEVICE Shared half_run(int row, int column, int half) const {
    return latent().at(row, (column & -32) + half * 16 + (column & 31) / 2);
  }
};

/// The same keys as a quantized cache has them. Of the scales, it has the aligned 8 bytes that hold the warp's.
struct RawSlice {
  using Codes = SharedTile<std::byte, step_keys, latent_columns>;
  using Rope = SharedTile<std::byte, step_keys, rope_columns * sizeof(bf16)>;
  using Scales = SharedTile<std::byte, step_keys, 16>;
  static constexpr int scale_bytes = 8;
  static constexpr int bytes = Codes::bytes + Rope::bytes + Scales::bytes;

  Shared base;

  [[nodiscard]] TEGULA_DEVICE Codes codes() const { return {base}; }
  [[nodiscard]] TEGULA_DEVICE SharedTile<f16, step_keys, latent_columns / 2> code_pairs() const { return {base}; }
  [[nodiscard]] TEGULA_DEVICE Rope rope() const { return {base + Codes::bytes}; }
  [[nodiscard]] TEGULA_DEVICE Scales scales() const { return {base + Codes::bytes + Rope::bytes}; }
};

/// Which of a row's columns the warps take.
struct Slicing {
  int coded_columns;  ///< Of each warp. Where a value includes the RoPE columns, a share of those follows.
  int code_bytes;     ///< Of each warp, as are the next two.
  int rope_bytes;
  int scale_bytes;
  int row_code_bytes;  ///< Of all warps, as is the next.
  int row_rope_bytes;
  int rope_offset;  ///< In a scaled format; otherwise 0.

  template <class Format>
  TEGULA_HOST_DEVICE static Slicing of(const Problem& problem) {
    if constexpr (Format::scaled) {
      return {Format::coded_columns / warps,
              Format::code_bytes / warps,
              Format::rope_bytes / warps,
              Format::scale_bytes / warps,
              Format::code_bytes,
              Format::rope_bytes,
              Format::rope_offset};
    } else {
      constexpr int size = Format::stride_bytes;
      return {latent_columns,
              latent_columns * size,
              rope_columns * size,
              0,
              problem.value_width * size,
              problem.rope_width * size,
              0};
    }
  }

  /// The column of the value for one of a warp's latent columns.
  [[nodiscard]] TEGULA_DEVICE int value_column(int warp, int column) const {
    const int rest = column - coded_columns;
    return rest < 0 ? warp * coded_columns + column : warps * coded_columns + warp * rope_columns + rest;
  }
};

/// Where a key lies: its codes, and its scales or else its RoPE part. Null for a key that is not there.
struct alignas(16) KeyAddress {
  std::byte* codes;
  std::byte* rest;
};

/// The block's shared memory. After the parts here, each warp has its stages, and then perhaps a slice of its own: for
/// converted keys, or for queries that direct reading has no registers for.
template <int Rows, Reading How>
struct Layout {
  static constexpr int strip_score_bytes = strip_rows * step_keys * sizeof(float);
  static constexpr int step_score_bytes = warps * Rows / strip_rows * strip_score_bytes;
  static constexpr int record_bytes = round_up(sizeof(Piece), 128);
  static constexpr int address_bytes = 2 * batch_keys * sizeof(KeyAddress);
  static constexpr int common_bytes = record_bytes + address_bytes + 2 * step_score_bytes;

  static constexpr int stages = How == Reading::direct ? 3 : 2;

  int stage_bytes;

  TEGULA_HOST_DEVICE static Layout of(bool raw) { return {raw ? RawSlice::bytes : Slice<bf16>::bytes}; }

  /// Whether the stages hold codes.
  [[nodiscard]] TEGULA_HOST_DEVICE bool raw() const { return stage_bytes == RawSlice::bytes; }
  [[nodiscard]] TEGULA_HOST_DEVICE bool has_slice() const { return How == Reading::direct ? Rows > strip_rows : raw(); }
  [[nodiscard]] TEGULA_HOST_DEVICE int warp_bytes() const {
    return stages * stage_bytes + (has_slice() ? Slice<bf16>::bytes : 0);
  }
  [[nodiscard]] int bytes() const { return common_bytes + warps * warp_bytes(); }

  /// The piece at hand, which would cost a tenth of the registers.
  TEGULA_DEVICE static Shared piece() { return shared_memory(); }

  /// Of the keys of two batches, by a key's number within the piece.
  TEGULA_DEVICE static Shared address(unsigned key) {
    return shared_memory() + record_bytes + static_cast<int>(key % (2 * batch_keys) * sizeof(KeyAddress));
  }

  /// Each warp's share of the scores, for two steps in turn. Between pieces, it is scratch memory.
  TEGULA_DEVICE static Shared scratch() { return shared_memory() + record_bytes + address_bytes; }
  TEGULA_DEVICE static Shared scores(int step, int strip, int warp) {
    return scratch() + (step & 1) * step_score_bytes + (strip * warps + warp) * strip_score_bytes;
  }

  [[nodiscard]] TEGULA_DEVICE Shared stage(int warp, int index) const {
    return shared_memory() + common_bytes + warp * warp_bytes() + index * stage_bytes;
  }

  /// A slice that the copies of a piece's first step do not write.
  [[nodiscard]] TEGULA_DEVICE Shared spare(int warp) const { return stage(warp, has_slice() ? stages : 1); }
};

}  // namespace tegula::mla::gpu
