// What a block keeps for each of its query rows, and which threads hold a row.
#pragma once

#include "mla/sm90/control.h"

namespace tegula::mla::sm90 {

/// Where a piece's row goes. The left value group works it out while it waits for the first weights.
struct alignas(16) Ending {
  void* target;
  float* lse;  ///< Null if none is to be written.
  int slot;    ///< -1 for a row that the piece finishes.
  float sink;
  Softmax softmax;  ///< The score group's to use. It leaves a finished row's normalizer in `base`.
};

/// The shared memory behind `Control`, in a kernel whose blocks hold up to `MaxRows` rows.
template <int MaxRows>
struct RowMemory : Control {
  static constexpr int max_rows = MaxRows;

  static constexpr int masks_at = Control::end + open_pieces * MaxRows * sizeof(Ending);
  static constexpr int factors_at = masks_at + MaxRows * sizeof(uint64_t);
  static constexpr int exchanges_at = factors_at + (max_stages + 3) * MaxRows * sizeof(float);
  static constexpr int exchange_bytes = warpgroup_warps * MaxRows * sizeof(float);
  static constexpr int tiles_at = round_up(exchanges_at + 4 * exchange_bytes, 1024);

  /// A field of a row's ending, such as `offsetof(Ending, slot)`.
  TEGULA_DEVICE static Shared ending(Cursor piece, int row, int field = 0) {
    return shared_memory() + Control::end + (piece.stage * MaxRows + row) * sizeof(Ending) + field;
  }

  /// The keys of a step that each row sees.
  TEGULA_DEVICE static SharedArray<uint64_t> masks() { return {shared_memory() + masks_at}; }

  /// What each row's sums so far are multiplied by, before this step's are added.
  TEGULA_DEVICE static SharedArray<float> factors(Cursor step) {
    return {shared_memory() + factors_at + step.stage * MaxRows * sizeof(float)};
  }

  /// The score group's own.
  TEGULA_DEVICE static SharedArray<float> query_scales() { return factors({max_stages}); }

  /// A value group's own: the largest magnitude in each row of a part.
  TEGULA_DEVICE static SharedArray<float> peaks(int side) { return factors({max_stages + 1 + side}); }
};

/// The rows of one main loop.
///
/// A wide loop has its rows on the products' M axis. Any other has keys on M and rows on N, so its products cost in
/// proportion to its rows, and it can take the keys from registers.
template <class Memory, int Rows, bool Wide>
struct RowShape : Memory {
  static constexpr bool wide = Wide;
  static constexpr int rows = Rows;

  using Scores = Accumulator<tile_keys, Rows, warpgroup_warps>;
  using PerQuery = std::conditional_t<wide, PerRow<Rows, warpgroup_warps>, PerColumn<Rows>>;
  static constexpr int query_slots = sizeof(PerQuery) / sizeof(float);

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

  /// Combines what all threads of a warpgroup hold for each row. Unless the loop is wide, this is a barrier of the
  /// group and takes an exchange, which another barrier must precede. Each group has one, and the score group the
  /// loader's too.
  template <class Combine>
  TEGULA_DEVICE static void reduce(PerQuery& values, Combine combine, int group, int exchange) {
    reduce_copies(values, combine);
    if constexpr (!wide) {
      const SharedArray<float> found{shared_memory() + Memory::exchanges_at + exchange * Memory::exchange_bytes};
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
