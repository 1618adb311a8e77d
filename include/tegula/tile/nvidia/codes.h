// Rows of 8- or 4-bit codes as left factors in float16, at one to three instructions for two elements. `load_converted`
// keeps the elements in order and costs several times that; here the axis that runs along a row is permuted instead.
#pragma once

#include "tegula/math/words.h"
#include "tegula/tile/fragments.h"

namespace tegula::tile {

/// Unswizzled rows in shared memory. A pitch that is an odd multiple of 16 bytes avoids bank conflicts.
template <class T, int Rows, int Pitch>
struct PitchedTile {
  static_assert(Pitch % 32 == 16, "a pitch must be an odd multiple of 16 bytes");

  using Element = T;
  static constexpr int rows = Rows;
  static constexpr int columns = Pitch / sizeof(T);
  static constexpr int pitch = Pitch;
  static constexpr int bytes = Rows * Pitch;

  Shared base;

  [[nodiscard]] TEGULA_DEVICE Shared at(int row, int column) const {
    return base + (row * Pitch + column * int{sizeof(T)});
  }
};

/// `Columns` codes of each row, for a product that sums along the rows' length.
template <Narrow Code, int Rows, int Columns, int Warps>
struct RowCodes {
  using Word = CodeWord<Code>;
  static constexpr int blocks = Columns * Code::width / 256;
  static_assert(Rows == 16 * Warps && Columns * Code::width % 256 == 0, "a warp loads 16 rows by blocks of 32 bytes");

  uint32_t words[blocks * detail::block_words];

  /// Calls `visit(place, first, second)` for the pairs of the eight columns from `start`, a multiple of 8. The other
  /// factor must have its elements `start + first` and `start + second` at `place` and `place + 1` on the summed axis.
  template <class Visit>
  TEGULA_DEVICE static void for_each_place(int start, Visit visit) {
    constexpr int span = 4 * Word::codes;  // The columns in 16 bytes.
    TEGULA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int skipped = i / Word::pairs * Word::codes;
      const int pair = i % Word::pairs;
      visit((start & -span) + 8 * pair + 2 * (((start & (span - 1)) + skipped) / Word::codes),
            skipped + Word::member(pair, 0), skipped + Word::member(pair, 1));
    }
  }

  /// `source` is a tile of bytes.
  template <class Tile>
  TEGULA_DEVICE void load(Tile source, int column) {
    const Shared first = detail::matrix_row(source, RowMap<Rows, Warps>::strip_start(0), 0);
    TEGULA_UNROLL
    for (int block = 0; block < blocks; ++block)
      arch::load_matrices<false>(&words[4 * block], first + (column * Code::width / 8 + 32 * block));
  }

  /// Each pair passes through `finish(row, column, pair)`, where `column` starts its run of 16 bytes.
  template <class Finish>
  TEGULA_DEVICE void widen(Operand<f16, Rows, Columns, Warps>& target, Finish finish) const {
    TEGULA_UNROLL
    for (int i = 0; i < blocks * detail::block_words; ++i) {
      TEGULA_UNROLL
      for (int pair = 0; pair < Word::pairs; ++pair) {
        target.values[0][2 * (i / 2 * Word::pairs + pair) + i % 2] =
            finish(RowMap<Rows, Warps>::at(i % 2), i / 2 * 4 * Word::codes, Word::widen_pair(words[i], pair));
      }
    }
  }
};

/// Of 16 rows, 64 columns for each warp, for a product that sums down the rows. A lane has a run of eight columns, and
/// they go to four operands, and so to four products, two to each: `index_of` says which.
template <Narrow Code, int Warps>
struct ColumnCodes {
  using Word = CodeWord<Code>;
  using Target = Operand<f16, 16 * Warps, 16, Warps>;
  static constexpr int run = 8;
  static constexpr int targets = run / Lanes::row_slots;
  static constexpr int run_words = run / Word::codes;

  Vector<uint32_t, run_words> runs[4];  ///< Of the rows that `ColumnMap<16>` gives this lane.

  TEGULA_DEVICE static int run_start() {
    return 4 * RowMap<16 * Warps, Warps>::strip_start(0) + run * Lanes::row(lane_index(), 0);
  }

  TEGULA_DEVICE static int index_of(int target, Row row) { return target * Lanes::row_slots + row.slot; }

  /// `corner` is this lane's run in row 0.
  template <int Pitch>
  TEGULA_DEVICE void load(Shared corner, int top) {
    TEGULA_UNROLL
    for (int slot = 0; slot < 4; ++slot)
      runs[slot] = load_shared<Vector<uint32_t, run_words>>(corner + (top + ColumnMap<16>::at(slot)) * Pitch);
  }

  /// Sets an operand to `pair(Column, index in the run)`: the elements of a row of the tile, and of the next.
  template <class Pair>
  TEGULA_DEVICE static void generate(Target& target, int number, Pair pair) {
    target.template for_each<2>([&](Row row, Column column) {
      target.values[target.strip(row)][target.index(row, column) / 2] = pair(column, index_of(number, row));
    });
  }

  /// Each pair passes through `finish(Column, pair)`.
  template <class Finish>
  TEGULA_DEVICE void widen(Target& target, int number, Finish finish) const {
    generate(target, number, [&](Column column, int index) {
      const int word = index / Word::codes;
      const uint32_t zipped = permute_bytes(runs[column.slot][word], runs[column.slot + 1][word],
                                            Word::zip(index % Word::codes / Word::pairs));
      return finish(column, Word::widen_pair(zipped, index % Word::pairs));
    });
  }
};

}  // namespace tegula::tile
