// The shapes, shared memory and barriers of the Hopper kernel. docs/mla-hopper.md explains its schedule.
#pragma once

#include "mla/split.h"

namespace tegula::mla::sm90 {

using namespace tile;

/// A block is four warpgroups: two for the values, one for the scores, and the loader.
constexpr int value_groups = 2;
constexpr int score_group = 2;
constexpr int loader_group = 3;
constexpr int block_threads = 4 * warpgroup_size;

/// Each of the loader's warps owns this many keys of a stage.
constexpr int warp_keys = tile_keys / warpgroup_warps;

/// A RoPE part is padded with zeros to this many columns.
constexpr int rope_columns = 64;

TEGULA_DEVICE int group_thread() { return thread_index() % warpgroup_size; }
/// For a value that all lanes have: tells the compiler so, which lets it keep descriptors in uniform registers.
TEGULA_DEVICE int uniform(int value) { return shuffle(value, 0); }

/// Adding the lane keeps the assembler from dropping the shuffle, and with it the hint.
template <class Tile>
TEGULA_DEVICE Tile uniform_tile(Tile tile) {
  return {Shared{shuffle(tile.base.address + lane_index(), 0)}};
}

TEGULA_DEVICE void sync_group(int group) { sync_threads(1 + group, warpgroup_size); }

/// How a piece's row ends. The score group writes it, and the value groups read it.
struct alignas(16) Ending {
  void* target;
  float normalizer;
  int slot;  ///< -1 for a finished row.
};

/// Keys pass through two rings of stages. The left one holds the first half of the latent part, then the RoPE part.
/// The right one holds the second half.
constexpr int left = 0;
constexpr int right = 1;

/// These lie at the start of shared memory, in one place for every loop, so they are set up before one is chosen.
struct Barriers {
  static constexpr int max_stages = 4;
  static constexpr int arrays = 7;
  static constexpr int bytes = round_up(arrays * max_stages * Barrier::bytes + warpgroup_warps, 16);

  TEGULA_DEVICE static StageBarriers array(int index) {
    return {shared_memory() + index * max_stages * Barrier::bytes};
  }

  /// Loader to score group: a stage has landed. The left barrier covers the gathered rows of both sides.
  TEGULA_DEVICE static StageBarriers landed(int side) { return array(side); }

  /// Score group to a value group: a step's weights and factors are ready.
  TEGULA_DEVICE static StageBarriers weighed(int side) { return array(2 + side); }

  /// Score group to both value groups: a piece's endings are ready.
  TEGULA_DEVICE static StageBarriers ended() { return array(4); }

  /// Value groups to loader. Each warp arrives twice: in a pair, once in each block. A left stage holds the weights, so
  /// both groups release it.
  TEGULA_DEVICE static StageBarriers released(int side) { return array(6 - side); }

  /// A byte for each of the loader's warps.
  TEGULA_DEVICE static Shared votes() { return array(arrays).base; }

  TEGULA_DEVICE static void init() {
    const int index = warp_index();
    if (index < arrays && elect_lane()) {
      array(index).init(max_stages, warpgroup_warps * (index == 6 ? 4 : index == 5 ? 2 : 1));
      fence_shared_for_async();
    }
  }
};

/// One main loop, for `Rows` query rows and a latent part of `Width` columns.
///
/// A wide loop has its rows on the products' M axis, and the left side of its queries in registers. That gets there
/// through a left stage, in a step of its own. A narrow loop has keys on M and rows on N, so its products cost in
/// proportion to its rows.
template <class Element, int Width, int Rows>
struct Loop : Barriers {
  using T = Element;
  static constexpr int half = Width / 2;
  static constexpr int rows = Rows;
  static constexpr bool wide = Rows == wide_rows;
  static constexpr int right_stages = Width == 512 ? 2 : 3;
  static constexpr int left_stages = right_stages + (wide ? 1 : 0);
  static constexpr int open_pieces = right_stages;  ///< The most that the stages can hold steps of.

  template <int Count>
  using Left = SharedTile<T, Count, half + rope_columns>;
  template <int Count>
  using Right = SharedTile<T, Count, half>;
  using Weights = SharedTile<T, tile_keys, Rows>;
  using Scores = Accumulator<tile_keys, Rows, warpgroup_warps>;
  /// A value group's sums come in slices, since no instruction may need more registers than a thread starts with.
  static constexpr int slice_columns = wide ? 128 : half;
  using Slice = Accumulator<wide ? Rows : slice_columns, wide ? slice_columns : Rows, warpgroup_warps>;
  using PerQuery = std::conditional_t<wide, PerRow<Rows, warpgroup_warps>, PerColumn<Rows>>;
  static constexpr int query_slots = sizeof(PerQuery) / sizeof(float);

  static constexpr int pieces_at = Barriers::bytes;
  static constexpr int endings_at = pieces_at + open_pieces * sizeof(Piece);
  static constexpr int masks_at = endings_at + open_pieces * Rows * sizeof(Ending);
  static constexpr int factors_at = masks_at + Rows * sizeof(uint64_t);
  static constexpr int exchanges_at = factors_at + left_stages * Rows * sizeof(float);
  static constexpr int exchange_bytes = wide ? 0 : warpgroup_warps * Rows * sizeof(float);
  static constexpr int left_at = round_up(exchanges_at + (left_stages + 3) * exchange_bytes, 1024);
  static constexpr int right_at = left_at + left_stages * Left<tile_keys>::bytes;
  static constexpr int queries_at = right_at + right_stages * Right<tile_keys>::bytes;
  static constexpr int query_bytes = Right<Rows>::bytes + (wide ? 0 : Left<Rows>::bytes);
  static constexpr int shared_bytes = queries_at + (wide ? 1 : open_pieces) * query_bytes;

  /// A role's place in both rings, and in the ring of pieces.
  struct Position {
    Cursor left;
    Cursor right;
    Cursor piece;

    TEGULA_DEVICE void next_left() { left.advance(left_stages); }
    TEGULA_DEVICE void next_right() { right.advance(right_stages); }
    TEGULA_DEVICE void next_piece() { piece.advance(open_pieces); }
  };

  TEGULA_DEVICE static Left<tile_keys> left_stage(Cursor step) {
    return {shared_memory() + left_at + step.stage * Left<tile_keys>::bytes};
  }
  TEGULA_DEVICE static Right<tile_keys> right_stage(Cursor step) {
    return {shared_memory() + right_at + step.stage * Right<tile_keys>::bytes};
  }

  TEGULA_DEVICE static Right<Rows> right_queries(const Position& at) {
    return {shared_memory() + queries_at + (wide ? 0 : at.piece.stage * query_bytes)};
  }
  TEGULA_DEVICE static Left<Rows> left_queries(const Position& at) {
    return {wide ? left_stage(at.left).base : right_queries(at).base + Right<Rows>::bytes};
  }

  /// The two parts of a left side.
  template <class Tile>
  TEGULA_DEVICE static auto latent(Tile tile) {
    return tile.template part<Tile::rows, half>(0, 0);
  }
  template <class Tile>
  TEGULA_DEVICE static auto rope(Tile tile) {
    return tile.template part<Tile::rows, rope_columns>(0, half);
  }

  /// The weights take the place of the keys' RoPE part, which only the scores need.
  TEGULA_DEVICE static Weights weights(Cursor step) { return {rope(left_stage(step)).base}; }

  TEGULA_DEVICE static Shared piece(Cursor piece) { return shared_memory() + pieces_at + piece.stage * sizeof(Piece); }
  TEGULA_DEVICE static SharedArray<Ending> endings(Cursor piece) {
    return {shared_memory() + endings_at + piece.stage * Rows * sizeof(Ending)};
  }

  /// The keys of a step that each row sees.
  TEGULA_DEVICE static SharedArray<uint64_t> masks() { return {shared_memory() + masks_at}; }

  /// What each row's sums so far are multiplied by, before this step's are added.
  TEGULA_DEVICE static SharedArray<float> factors(Cursor step) {
    return {shared_memory() + factors_at + step.stage * Rows * sizeof(float)};
  }

  /// Calls `visit(query row, key or column, value)` for this lane's part of the scores or sums.
  template <class Tile, class Visit>
  TEGULA_DEVICE static void for_each_element(Tile& tile, Visit visit) {
    for_each(tile, [&](Row row, Column column, float& value) {
      if constexpr (wide) {
        visit(row, column, value);
      } else {
        visit(column, row, value);
      }
    });
  }

  /// Combines what all threads of a warpgroup hold for each row. In a narrow loop this is a barrier of the group, and
  /// takes an exchange: one for each stage, then one for each group.
  template <class Combine>
  TEGULA_DEVICE static void reduce(PerQuery& values, Combine combine, int group, int exchange) {
    reduce_copies(values, combine);
    if constexpr (!wide) {
      const SharedArray<float> found{shared_memory() + exchanges_at + exchange * exchange_bytes};
      if (holds_first_copy(values)) {
        for_each(values, [&](Column row, float value) { found.store(group_thread() / warp_size * Rows + row, value); });
      }
      sync_group(group);
      load(values, found);
      TEGULA_UNROLL
      for (int warp = 1; warp < warpgroup_warps; ++warp) {
        PerQuery other;
        load(other, found.from(warp * Rows));
        for_each(values, [&](Column row, float& value) { value = combine(value, other[row]); });
      }
    }
  }

  /// True in one thread of a warpgroup for each row.
  TEGULA_DEVICE static bool speaks_for_rows() {
    return holds_first_copy(PerQuery{}) && (wide || group_thread() < warp_size);
  }
};

}  // namespace tegula::mla::sm90
