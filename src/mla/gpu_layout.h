// How a block of the portable kernel is laid out. It takes 16 keys a step, and each of its four warps a slice of their
// columns: 128 of the latent part and 16 of the RoPE part. A warp copies, converts and multiplies its slice alone, so
// the block meets only for the softmax.
#pragma once

#include "mla/split.h"

namespace tegula::mla::gpu {

using namespace tile;

constexpr int warps = 4;
constexpr int block_threads = warps * warp_size;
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
  using CodePairs = SharedTile<f16, step_keys, latent_columns / 2>;
  using Rope = SharedTile<std::byte, step_keys, rope_columns * sizeof(bf16)>;
  using Scales = SharedTile<std::byte, step_keys, 16>;
  static constexpr int scale_bytes = 8;
  static constexpr int bytes = Codes::bytes + Rope::bytes + Scales::bytes;

  Shared base;

  [[nodiscard]] TEGULA_DEVICE Codes codes() const { return {base}; }
  [[nodiscard]] TEGULA_DEVICE CodePairs code_pairs() const { return {base}; }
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

/// What the warps hand each other in a step.
template <int Rows>
struct Exchange {
  /// A warp's share of the scores. The two spare rows put the halves of a row in different banks.
  using Share = SharedTile<float, Rows, step_keys, 32, Rows + 2>;
  static constexpr int share_bytes = 2 * Share::panel_stride;
  static constexpr int weight_bytes = Rows * step_keys * sizeof(f16);
  static constexpr int bytes = warps * share_bytes + weight_bytes + round_up(Rows * sizeof(float), 128);

  Shared base;

  [[nodiscard]] TEGULA_DEVICE Share share(int warp) const { return {base + warp * share_bytes}; }

  template <class T>
  [[nodiscard]] TEGULA_DEVICE SharedTile<T, Rows, step_keys> weights() const {
    return {share(warps).base};
  }

  /// For each row's sums before this step.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> factors() const { return {share(warps).base + weight_bytes}; }
};

/// How far a block has got through its pieces.
struct alignas(16) Walk {
  Walker walker{Share{}};
};

/// Where a row's results go.
struct alignas(16) Destination {
  Place place;
  int slot;  ///< Among the partials, or -1.
};

/// The block's shared memory. After the parts here, each warp has its stages, and then perhaps a slice of its own: for
/// converted keys, or for queries that direct reading has no registers for.
template <int Rows, Reading How>
struct Layout {
  static constexpr int record_bytes = round_up(sizeof(Piece) + sizeof(Walk), 128);
  static constexpr int address_bytes = 2 * batch_keys * sizeof(KeyAddress);
  static constexpr int exchanges_start = record_bytes + address_bytes + Rows * sizeof(Destination);

  static constexpr int common_bytes = exchanges_start + 2 * Exchange<Rows>::bytes;

  /// Direct reading still needs a step's keys during the next.
  static constexpr int fewest_stages = How == Reading::direct ? 3 : 2;
  static constexpr int most_stages = How == Reading::general ? fewest_stages : 4;

  int stage_bytes;
  int stages;

  TEGULA_HOST_DEVICE static Layout of(bool raw, bool deep) {
    return {raw ? RawSlice::bytes : Slice<bf16>::bytes, deep ? most_stages : fewest_stages};
  }

  /// Whether the stages hold codes.
  [[nodiscard]] TEGULA_HOST_DEVICE bool raw() const { return stage_bytes == RawSlice::bytes; }
  [[nodiscard]] TEGULA_HOST_DEVICE bool has_slice() const { return How == Reading::direct ? Rows > strip_rows : raw(); }
  [[nodiscard]] TEGULA_HOST_DEVICE int warp_bytes() const {
    return stages * stage_bytes + (has_slice() ? Slice<bf16>::bytes : 0);
  }
  [[nodiscard]] int bytes() const { return common_bytes + warps * warp_bytes(); }

  /// The piece at hand, and the way to the next, which would cost a tenth of the registers.
  TEGULA_DEVICE static Shared piece() { return shared_memory(); }

  TEGULA_DEVICE static Shared walk() { return piece() + sizeof(Piece); }

  /// Of the keys of two batches, by a key's number within the piece.
  TEGULA_DEVICE static Shared address(unsigned key) {
    return shared_memory() + record_bytes + static_cast<int>(key % (2 * batch_keys) * sizeof(KeyAddress));
  }

  TEGULA_DEVICE static SharedArray<Destination> destinations() {
    return {shared_memory() + record_bytes + address_bytes};
  }

  /// Steps take two exchanges in turn. Between pieces, the shares of the first are scratch memory.
  TEGULA_DEVICE static Shared scratch() { return shared_memory() + exchanges_start; }
  TEGULA_DEVICE static Exchange<Rows> exchange() { return {scratch()}; }

  [[nodiscard]] TEGULA_DEVICE Shared stage(int warp, int index) const {
    return shared_memory() + common_bytes + warp * warp_bytes() + index * stage_bytes;
  }

  /// A slice that the copies of a piece's first step do not write.
  [[nodiscard]] TEGULA_DEVICE Shared spare(int warp) const { return stage(warp, has_slice() ? stages : 1); }
};

}  // namespace tegula::mla::gpu
