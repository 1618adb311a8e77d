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

/// Each of the loader's warps owns this many rows of a stage.
constexpr int warp_keys = tile_keys / warpgroup_warps;

/// A RoPE part is padded with zeros to this many columns.
constexpr int rope_columns = 64;

TEGULA_DEVICE int group_thread() { return thread_index() & (warpgroup_size - 1); }
/// For a value that all lanes have: tells the compiler so, which lets it keep descriptors in uniform registers.
TEGULA_DEVICE int uniform(int value) { return shuffle(value, 0); }

TEGULA_DEVICE void sync_group(int group) { sync_threads(1 + group, warpgroup_size); }

/// The step before.
TEGULA_DEVICE Cursor before(Cursor step, int stages) {
  return step.stage > 0 ? Cursor{step.stage - 1, step.parity} : Cursor{stages - 1, step.parity ^ 1};
}

/// Where a piece's row goes. The left value group works it out while it waits for the first weights.
struct alignas(16) Ending {
  void* target;
  float* lse;  ///< Null if none is to be written.
  int slot;    ///< -1 for a row that the piece finishes.
  float sink;
  Softmax softmax;  ///< The score group's to use. It leaves a finished row's normalizer in `base`.
};

/// Keys pass through two rings of stages. The left one holds the first half of the latent part, then the RoPE part.
/// The right one holds the second half.
constexpr int left = 0;
constexpr int right = 1;

/// A narrow loop does without the last left stage.
constexpr int right_stages = 2;
constexpr int max_left_stages = 3;
constexpr int open_pieces = 2;  ///< The most that the stages can hold steps of.

TEGULA_HOST_DEVICE constexpr int left_stages(bool wide) { return wide ? max_left_stages : max_left_stages - 1; }

/// A role's place in both rings, and in the ring of pieces.
struct Position {
  Cursor left;
  Cursor right;
  Cursor piece;

  TEGULA_DEVICE void next_left(bool wide) { left.advance(left_stages(wide)); }
  TEGULA_DEVICE void next_right() { right.advance(right_stages); }
  TEGULA_DEVICE void next_piece() { piece.advance(open_pieces); }
};

/// The start of shared memory.
struct Control {
  static constexpr int arrays = 10;
  static constexpr int votes_at = arrays * max_left_stages * Barrier::bytes;
  static constexpr int scratch_at = round_up(votes_at + warpgroup_warps, 16);
  static constexpr int pieces_at = scratch_at + share_scratch_bytes<warpgroup_size>;
  static constexpr int endings_at = pieces_at + open_pieces * sizeof(Piece);
  static constexpr int masks_at = endings_at + open_pieces * wide_rows * sizeof(Ending);
  static constexpr int factors_at = masks_at + wide_rows * sizeof(uint64_t);
  static constexpr int exchanges_at = factors_at + max_left_stages * wide_rows * sizeof(float);
  static constexpr int exchange_bytes = warpgroup_warps * wide_rows / 2 * sizeof(float);
  static constexpr int bytes = round_up(exchanges_at + (max_left_stages + 3) * exchange_bytes, 1024);

  TEGULA_DEVICE static StageBarriers array(int index) {
    return {shared_memory() + index * max_left_stages * Barrier::bytes};
  }

  /// Loader to score group: a stage has landed. The left barrier also covers the queries, and all gathered rows.
  TEGULA_DEVICE static StageBarriers landed(int side) { return array(side); }

  /// Score group to a value group: a step's weights and factors are ready.
  TEGULA_DEVICE static StageBarriers weighed(int side) { return array(2 + side); }

  /// For each piece. Loader to all: its record is written. Left value group to the others: so are its endings. Score
  /// group to both value groups: so are its normalizers.
  TEGULA_DEVICE static StageBarriers opened() { return array(4); }
  TEGULA_DEVICE static StageBarriers placed() { return array(5); }
  TEGULA_DEVICE static StageBarriers ended() { return array(6); }

  /// Value groups to loader. Each warp arrives twice: in a pair, once in each block. A left stage holds the weights, so
  /// both groups release it.
  TEGULA_DEVICE static StageBarriers released(int side) { return array(8 - side); }

  /// Score group to loader: the grid before this one has finished.
  TEGULA_DEVICE static Barrier inputs_ready() { return array(9)[{}]; }

  TEGULA_DEVICE static void init() {
    const int index = warp_index();
    if (index < arrays && elect_lane()) {
      array(index).init(max_left_stages, warpgroup_warps * (index == 8 ? 4 : index == 7 ? 2 : 1));
      fence_shared_for_async();
    }
  }

  /// The loader's own: a byte for each warp, and room for `find_share`.
  TEGULA_DEVICE static Shared votes() { return shared_memory() + votes_at; }
  TEGULA_DEVICE static Shared scratch() { return shared_memory() + scratch_at; }

  TEGULA_DEVICE static Shared piece(Cursor piece) { return shared_memory() + pieces_at + piece.stage * sizeof(Piece); }

  /// A field of a row's ending, such as `offsetof(Ending, slot)`.
  TEGULA_DEVICE static Shared ending(Cursor piece, int row, int field = 0) {
    return shared_memory() + endings_at + (piece.stage * wide_rows + row) * sizeof(Ending) + field;
  }

  /// The keys of a step that each row sees.
  TEGULA_DEVICE static SharedArray<uint64_t> masks() { return {shared_memory() + masks_at}; }

  /// What each row's sums so far are multiplied by, before this step's are added.
  TEGULA_DEVICE static SharedArray<float> factors(Cursor step) {
    return {shared_memory() + factors_at + step.stage * wide_rows * sizeof(float)};
  }
};

/// The rest of shared memory, for a latent part of `Width` columns.
///
/// A wide loop holds the left side of its queries in registers. That gets there through a left stage, in a step of its
/// own. A narrow loop keeps it in the last left stage, where each open piece has half of the rows.
template <class Element, int Width>
struct Stages : Control {
  using T = Element;
  static constexpr int half = Width / 2;

  using Left = SharedTile<T, tile_keys, half + rope_columns>;
  using Right = SharedTile<T, tile_keys, half>;
  static constexpr int right_at = Control::bytes + max_left_stages * Left::bytes;
  static constexpr int shared_bytes = right_at + (right_stages + 1) * Right::bytes;

  TEGULA_DEVICE static Left left_stage(Cursor step) {
    return {shared_memory() + Control::bytes + step.stage * Left::bytes};
  }
  TEGULA_DEVICE static Right right_stage(Cursor step) {
    return {shared_memory() + right_at + step.stage * Right::bytes};
  }

  TEGULA_DEVICE static Left left_queries(const Position& at, bool wide) {
    return left_stage(wide ? at.left : Cursor{max_left_stages - 1});
  }
  TEGULA_DEVICE static Right right_queries() { return right_stage({right_stages}); }
  TEGULA_DEVICE static int first_query_row(const Position& at, bool wide) {
    return wide ? 0 : at.piece.stage * (wide_rows / open_pieces);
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
};

/// One main loop. A wide one has its rows on the products' M axis. A narrow one has keys on M and rows on N, so its
/// products cost in proportion to its rows.
template <class T, int Width, int Rows>
struct Loop : Stages<T, Width> {
  using Base = Stages<T, Width>;
  static constexpr int rows = Rows;
  static constexpr bool wide = Rows == wide_rows;

  using Weights = SharedTile<T, tile_keys, Rows>;
  using Scores = Accumulator<tile_keys, Rows, warpgroup_warps>;
  using PerQuery = std::conditional_t<wide, PerRow<Rows, warpgroup_warps>, PerColumn<Rows>>;
  static constexpr int query_slots = sizeof(PerQuery) / sizeof(float);

  /// A value group's sums come in slices, since no instruction may need more registers than a thread starts with.
  static constexpr int slice_columns = wide ? 128 : Base::half;
  using Slice = Accumulator<wide ? Rows : slice_columns, wide ? slice_columns : Rows, warpgroup_warps>;

  /// The weights take the place of the keys' RoPE part, which only the scores need.
  TEGULA_DEVICE static Weights weights(Cursor step) { return {Base::rope(Base::left_stage(step)).base}; }

  /// Of an element of the scores or sums.
  TEGULA_DEVICE static auto query_of(Row row, Column column) {
    if constexpr (wide) {
      return row;
    } else {
      return column;
    }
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
      const SharedArray<float> found{shared_memory() + Control::exchanges_at + exchange * Control::exchange_bytes};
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
