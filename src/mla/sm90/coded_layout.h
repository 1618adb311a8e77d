// The stages of a quantized cache. Rows stay as they are stored, and become float16 on their way into registers.
#pragma once

#include "tegula/tile/nvidia/codes.h"

#include "mla/sm90/rows.h"

namespace tegula::mla::sm90::coded {

constexpr int value_width = 512;

/// Products with the queries take this many columns at a time.
constexpr int chunk_columns = 64;

/// A format's row in a stage. The scales of a format that keeps them apart go behind it.
template <class Format>
struct StagedRow {
  static constexpr int coded_columns = value_width + rope_columns;
  static constexpr int width = coded_columns;
  static constexpr int bytes = coded_columns;
  static constexpr int ratio_groups = 0;
  static constexpr bool scales_apart = false;
};

template <class Format>
  requires Format::scaled
struct StagedRow<Format> {
  static constexpr int coded_columns = Format::coded_columns;
  static constexpr int width = Format::width;
  static constexpr int bytes = Format::row_bytes;
  static constexpr int ratio_groups = value_width / Format::group;
  static constexpr bool scales_apart = Format::scales_in_block;
  static constexpr int scales_at = scales_apart ? bytes : Format::scale_offset;
};

/// A kernel for blocks of up to `MaxRows` rows. Queries are e4m3 with `Fp8Queries`, and otherwise either 16-bit type.
template <class CacheFormat, bool Fp8Queries, int MaxRows>
struct Stages : RowMemory<MaxRows> {
  using Format = CacheFormat;
  using Code = typename Format::Code;
  using Staged = StagedRow<Format>;
  using Memory = RowMemory<MaxRows>;
  static constexpr bool fp8_queries = Fp8Queries;
  static constexpr bool heavy = MaxRows == wide_rows;
  static constexpr int chunks = Staged::coded_columns / chunk_columns;

  /// Whether the RoPE columns are a part of the value, and so need a unit too.
  static constexpr bool rope_in_value = Staged::coded_columns < value_width;

  /// float16 queries take two bfloat16 terms against a bfloat16 RoPE part. A heavy block has no room for the second.
  static constexpr int rope_terms = !Format::scaled ? 0 : heavy ? 1 : 2;

  using Keys = PitchedTile<Code, tile_keys, Staged::bytes | 16>;
  using Queries = SharedTile<std::conditional_t<Fp8Queries, e4m3, f16>, MaxRows, Staged::coded_columns>;
  using RopeQueries = SharedTile<bf16, MaxRows, rope_columns>;

  static constexpr int rope_queries_at = Memory::tiles_at + Queries::bytes;
  static constexpr int weights_at = rope_queries_at + rope_terms * RopeQueries::bytes;
  static constexpr int weight_bytes = tile_keys * MaxRows * sizeof(f16);
  static constexpr int stages_at = weights_at + 2 * weight_bytes;
  static constexpr int stage_bytes = Keys::bytes + Staged::ratio_groups * tile_keys * sizeof(f16);
  static constexpr int room = (heavy ? 227 : 225) * 1024;
  static constexpr int stages = std::min((room - stages_at) / stage_bytes, max_stages);
  static constexpr int shared_bytes = stages_at + stages * stage_bytes;
  static_assert(stages >= 3);

  TEGULA_DEVICE static Queries queries() { return {shared_memory() + Memory::tiles_at}; }
  TEGULA_DEVICE static RopeQueries rope_queries(int term) {
    return {shared_memory() + rope_queries_at + term * RopeQueries::bytes};
  }

  TEGULA_DEVICE static Keys keys(Cursor step) { return {shared_memory() + stages_at + step.stage * stage_bytes}; }

  /// A key's scale for a group of columns, over its unit, in float16. For RoPE columns in the value, it is the unit's
  /// inverse in bfloat16.
  TEGULA_DEVICE static Shared ratio(Cursor step, int group, int key) {
    return keys(step).base + Keys::bytes + (group * tile_keys + key) * int{sizeof(f16)};
  }
};

/// One main loop.
template <class Stages, int Rows>
struct Loop : RowShape<Stages, Rows, false> {
  static constexpr bool can_track_tops = !Stages::heavy;

  /// Steps take turns in two buffers.
  TEGULA_DEVICE static SharedTile<f16, tile_keys, Rows> weights(int buffer) {
    return {shared_memory() + Stages::weights_at + buffer * Stages::weight_bytes};
  }
};

}  // namespace tegula::mla::sm90::coded
