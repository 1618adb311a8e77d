// What a block keeps for each of its query rows, and which threads hold a row.
#pragma once

#include "tegula/tile/scatter.h"

#include "mla/sm90/control.h"

namespace tegula::mla::sm90 {

/// Where a piece's row goes. The left value group works it out while it waits for the first weights.
struct alignas(16) Ending {
  void* target;
  float* lse;  ///< Null if none is to be written.
  int slot;    ///< -1 for a row that the piece finishes.
  float sink;
  float normalizer;  ///< From the score group.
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

  /// The score group's own: the base of each row's softmax.
  TEGULA_DEVICE static SharedArray<float> bases() { return factors({max_stages}); }

  /// A value group's own: what each row of a part is multiplied by.
  TEGULA_DEVICE static SharedArray<float> part_factors(int side) { return factors({max_stages + 1 + side}); }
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

  /// Leaves what the threads of a warpgroup hold for each row in an exchange, for `collect` after a barrier of the
  /// group. Another barrier must precede it. Each group has an exchange, and the score group the loader's too.
  template <class Combine>
  TEGULA_DEVICE static void publish(PerQuery values, Combine combine, int exchange) {
    if constexpr (wide) {
      reduce_copies(values, combine);
      if (holds_first_copy(values))
        for_each(values, [&](Row row, float value) { store_shared(shares(exchange, row), value); });
    } else {
      TEGULA_UNROLL
      for (int first = 0; first < Rows; first += 16) {
        PerColumn<16> part;
        for_each(part, [&](Column row, float& value) { value = values.values[first * query_slots / Rows + row.slot]; });
        const Scattered total = scatter(part, combine);
        if (total.is_first_copy)
          SharedArray<float>{shares(exchange, first + total.index)}.store(group_thread() / warp_size, total.value);
      }
    }
  }

  template <class Combine>
  TEGULA_DEVICE static float collect(int row, Combine combine, int exchange) {
    if constexpr (wide) return load_shared<float>(shares(exchange, row));
    const auto found = load_shared<Vector<float, warpgroup_warps>>(shares(exchange, row));
    return combine(combine(found[0], found[1]), combine(found[2], found[3]));
  }

  /// One thread for each row calls `finish(row, largest)`, with the largest value that any thread of a warpgroup holds
  /// for it. Afterwards, those threads see what it wrote. Unless the loop is wide, this takes the group's exchange.
  template <class Finish>
  TEGULA_DEVICE static void find_largest(PerQuery values, int group, Finish finish) {
    if constexpr (wide) {
      reduce_copies(values, Max{});
      sync_warp();
      if (holds_first_copy(values)) for_each(values, finish);
      sync_warp();
    } else {
      publish(values, Max{}, group);
      sync_group(group);
      if (group_thread() < Rows) finish(group_thread(), collect(group_thread(), Max{}, group));
      sync_group(group);
    }
  }

 private:
  /// A row's place in an exchange: a float for each warp.
  TEGULA_DEVICE static Shared shares(int exchange, int row) {
    return shared_memory() + Memory::exchanges_at + exchange * Memory::exchange_bytes +
           row * warpgroup_warps * int{sizeof(float)};
  }
};

}  // namespace tegula::mla::sm90
