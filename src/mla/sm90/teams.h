// How many rows a block holds, and how many blocks share a tile: a model of the time decides, from shapes alone.
#pragma once

#include "mla/plan.h"
#include "mla/sm90/control.h"

namespace tegula::mla::sm90 {

inline bool has_scales(const Problem& problem) {
  return with_cache_format(problem.format, [&]<class Format>() { return Format::scaled; });
}

/// Microseconds on an H100.
struct Model {
  float tile;      ///< For a block's step, beside what its rows cost.
  float tile_row;  ///< For each row of that.
  float piece;     ///< For starting and ending a piece. Each of its rows adds a thirtieth.
  int token_bytes;

  static constexpr float part_row = 0.12F;  ///< For combining, if rows are split.
  static constexpr float memory_bytes = 3.1e6F;
  static constexpr float l2_bytes = 4.5e6F;

  static Model of(const Problem& problem) {
    const int width = problem.value_width + problem.rope_width;
    const float size = static_cast<float>(width) / 576;
    if (problem.format == CacheFormat::plain) return {0.95F * size, 0.0115F * size, 1, 2 * width};
    if (problem.fp8_queries()) return {1, 0.012F, 1.5F, width};
    return has_scales(problem) ? Model{1.25F, 0.022F, 2, width} : Model{1.1F, 0.017F, 2, width};
  }

  /// Lengths are not known here, so every request counts as long as its pages allow.
  [[nodiscard]] float time(const Problem& problem, int rows, int block_rows, int gang, int multiprocessors) const {
    const int gangs = multiprocessors / gang;
    const auto slabs =
        static_cast<float>(int64_t{problem.requests()} * problem.kv_heads * ceil_div(rows, block_rows * gang));
    const auto tiles = static_cast<float>(std::max(ceil_div(problem.most_keys(), tile_keys), 1));
    const float steps = std::ceil(slabs * tiles / static_cast<float>(gangs));
    const float bytes = slabs * tiles * static_cast<float>(tile_keys * token_bytes);
    const auto held = static_cast<float>(block_rows);
    const float loop = std::max({steps * (tile + tile_row * held), bytes / memory_bytes,
                                 bytes * static_cast<float>(gang % 2 == 0 ? gang / 2 : gang) / l2_bytes});
    const bool splits = slabs < 0.96F * static_cast<float>(gangs);
    return loop + std::max(steps / tiles, 1.0F) * piece * (1 + held / 30) + (splits ? part_row * held : 0);
  }
};

/// A heavy block of a quantized cache has no registers for largest scores, and no memory for float16 queries' RoPE.
inline int most_block_rows(const Problem& problem) {
  const bool only_light = problem.format != CacheFormat::plain &&
                          (problem.max_scores || (has_scales(problem) && problem.out.dtype == DType::f16));
  return only_light ? light_rows : wide_rows;
}

inline Team choose_team(const Problem& problem, int multiprocessors) {
  const int most_rows = most_block_rows(problem);
  const int rows = ceil_div(problem.tokens(), std::max(problem.requests(), 1)) * problem.group();

  // Prefixes are shared only among lone blocks.
  const bool lone = problem.schedule != nullptr && problem.batch > 1 && rows <= most_rows;
  const Model model = Model::of(problem);
  int best_rows = most_rows;
  int best_gang = 1;
  float best = infinity;

  // Loops round differently, so under batch invariance the choice cannot follow the batch.
  for (int block_rows = problem.batch_invariant ? most_rows : 16; block_rows <= most_rows; block_rows *= 2) {
    const int blocks = ceil_div(rows, block_rows);
    if (lone && blocks > 1) continue;
    for (const int gang : {blocks, 4, 2}) {
      if (gang > std::min({blocks, 8, multiprocessors})) continue;
      const float time = model.time(problem, rows, block_rows, gang, multiprocessors);
      if (time >= best) continue;
      best = time;
      best_rows = block_rows;
      best_gang = gang;
    }
  }
  return Team::of(best_rows, best_gang);
}

/// Heavy blocks multiply a prefix faster, but cost any call a few microseconds. So they take only those calls whose
/// keys, unless shared, would need far longer than that.
inline Plan make_plan(const Problem& problem, int multiprocessors) {
  const Team team = choose_team(problem, multiprocessors);
  const float bytes = static_cast<float>(int64_t{problem.batch} * problem.most_keys() * Model::of(problem).token_bytes);
  const int prefix_rows =
      problem.format == CacheFormat::plain && bytes > 100 * Model::memory_bytes ? wide_rows : light_rows;
  return mla::make_plan(problem, team, multiprocessors, Team::of(std::max(team.block_rows, prefix_rows), 2));
}

}  // namespace tegula::mla::sm90
