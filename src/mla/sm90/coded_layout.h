// The stages of a quantized cache. Rows stay as they are stored, and become float16 on their way into registers.
#pragma once

#include "tegula/tile/nvidia/codes.h"

#include "mla/sm90/rows.h"

namespace tegula::mla::sm90::coded {

/// Products with the queries take this many columns at a time.
constexpr int chunk_columns = 64;

/// A format's row in a stage.
template <class Format, int Width>
struct StagedRow {
  static constexpr int coded_columns = Width + rope_columns;
  static constexpr int width = coded_columns;
  static constexpr int bytes = coded_columns;
  static constexpr int ratio_groups = 0;
  static constexpr bool scales_apart = false;
  static constexpr int scale_bytes = 0;
};

template <class Format, int Width>
  requires Format::scaled
struct StagedRow<Format, Width> {
  static constexpr int coded_columns = Format::coded_columns;
  static constexpr int width = Format::width;
  static constexpr int bytes = Format::row_bytes;
  static constexpr int ratio_groups = Width / Format::group;
  static constexpr bool scales_apart = Format::scales_in_block;
  static constexpr int scale_bytes = scales_apart ? Format::scale_bytes : 0;  ///< Outside the row.
};

/// A kernel for values of `Width` columns, and blocks of up to `MaxRows` rows. Queries are e4m3 with `Fp8Queries`, and
/// otherwise either 16-bit type.
template <class CacheFormat, int Width, bool Fp8Queries, int MaxRows>
struct Stages : RowMemory<MaxRows> {
  using Format = CacheFormat;
  using Code = typename Format::Code;
  using Staged = StagedRow<Format, Width>;
  using Memory = RowMemory<MaxRows>;
  static constexpr int value_width = Width;
  static constexpr bool fp8_queries = Fp8Queries;
  static constexpr bool heavy = MaxRows == wide_rows;
  static constexpr int chunks = Staged::coded_columns / chunk_columns;

  /// Whether the RoPE columns are a part of the value, and so need a unit too.
  static constexpr bool rope_in_value = Staged::coded_columns < value_width;

  /// float16 queries take two bfloat16 terms against a bfloat16 RoPE part. A heavy block has no room for the second.
  static constexpr int rope_terms = !Format::scaled ? 0 : heavy ? 1 : 2;

  /// The FP8 tensor cores read keys from the stage. They need a swizzle, and so a tile of its own for the RoPE part.
  using Keys = std::conditional_t<Fp8Queries, SharedTile<e4m3, tile_keys, value_width>,
                                  PitchedTile<Code, tile_keys, Staged::bytes | 16>>;
  using RopeKeys = SharedTile<e4m3, tile_keys, rope_columns>;
  using Queries = SharedTile<std::conditional_t<Fp8Queries, e4m3, f16>, MaxRows, Staged::coded_columns>;
  using RopeQueries = SharedTile<bf16, MaxRows, rope_columns>;

  static constexpr int rope_queries_at = Memory::tiles_at + Queries::bytes;
  static constexpr int weights_at = rope_queries_at + rope_terms * RopeQueries::bytes;
  static constexpr int weight_bytes = tile_keys * MaxRows * sizeof(f16);
  static constexpr int stages_at = weights_at + 2 * weight_bytes;
  static constexpr int scales_at = Keys::bytes + Staged::ratio_groups * tile_keys * sizeof(f16);  ///< In a stage.
  static constexpr int stage_bytes = scales_at + tile_keys * Staged::scale_bytes + (Fp8Queries ? RopeKeys::bytes : 0);
  static constexpr int room = (heavy ? 227 : 225) * 1024;
  static constexpr int stages = std::min((room - stages_at) / stage_bytes, max_stages);
  static constexpr int query_scales_at = stages_at + stages * stage_bytes;
  static constexpr int shared_bytes = query_scales_at + MaxRows * sizeof(float);
  static_assert(stages >= 3 && shared_bytes <= room && (!Fp8Queries || stages_at % 1024 == 0));

  TEGULA_DEVICE static Queries queries() { return {shared_memory() + Memory::tiles_at}; }
  TEGULA_DEVICE static RopeQueries rope_queries(int term) {
    return {shared_memory() + rope_queries_at + term * RopeQueries::bytes};
  }

  /// What turns a row's products into base-2 scores.
  TEGULA_DEVICE static SharedArray<float> query_scales() { return {shared_memory() + query_scales_at}; }

  TEGULA_DEVICE static Keys keys(Cursor step) { return {shared_memory() + stages_at + step.stage * stage_bytes}; }

  TEGULA_DEVICE static RopeKeys rope_keys(Cursor step) { return {keys(step).base + Keys::bytes}; }

  /// A key's scales as they are stored.
  TEGULA_DEVICE static Shared scales(Cursor step, int key) {
    if constexpr (Staged::scales_apart) {
      return keys(step).base + scales_at + key * Staged::scale_bytes;
    } else {
      return keys(step).at(key, Format::scale_offset);
    }
  }

  /// A key's scale for a group of columns, over its unit, in float16.
  TEGULA_DEVICE static Shared ratio(Cursor step, int group, int key) {
    return keys(step).base + Keys::bytes + (group * tile_keys + key) * int{sizeof(f16)};
  }
};

/// One main loop.
template <class Stages, int Rows>
struct Loop : RowShape<Stages, Rows, false> {
  static constexpr bool full = Rows > light_rows;
  static constexpr bool can_track_tops = !Stages::heavy;

  /// Steps take turns in two buffers.
  TEGULA_DEVICE static SharedTile<f16, tile_keys, Rows> weights(int buffer) {
    return {shared_memory() + Stages::weights_at + buffer * Stages::weight_bytes};
  }
};

}  // namespace tegula::mla::sm90::coded
