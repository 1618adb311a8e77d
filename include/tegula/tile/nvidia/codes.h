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

  /// Of eight neighbouring columns, this many at a time stay neighbours.
  static constexpr int place_run = 16 / Word::codes;

  /// Calls `visit(place, member)` for the runs of the eight columns from `start`, a multiple of 8. The other factor
  /// must have its element `start + member(i)` at `place + i` on the summed axis, for each i below `place_run`.
  template <class Visit>
  TEGULA_DEVICE static void for_each_place(int start, Visit visit) {
    constexpr int span = 4 * Word::codes;  // The columns in 16 bytes.
    TEGULA_UNROLL
    for (int pair = 0; pair < Word::pairs; ++pair) {
      visit((start & -span) + 8 * pair + 2 * ((start & (span - 1)) / Word::codes),
            [&](int i) { return i / 2 * Word::codes + Word::member(pair, i % 2); });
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

/// Of 16 rows, eight runs of columns for each warp, for a product that sums down the rows. A lane has one run, whose
/// columns go two at a time to operands, and so to products: `index_of` says which.
template <Narrow Code, int Warps, int Run = 8>
struct ColumnCodes {
  using Word = CodeWord<Code>;
  using Target = Operand<f16, 16 * Warps, 16, Warps>;
  static constexpr int run = Run;
  static constexpr int targets = run / Lanes::row_slots;
  static constexpr int run_words = run / Word::codes;

  Vector<uint32_t, run_words> runs[4];  ///< Of the rows that `ColumnMap<16>` gives this lane.

  TEGULA_DEVICE static int run_start() {
    return targets * RowMap<16 * Warps, Warps>::strip_start(0) + run * Lanes::row(lane_index(), 0);
  }

  TEGULA_DEVICE static int index_of(int target, Row row) { return target * Lanes::row_slots + row.slot; }

  /// `source` is a tile of bytes, in which this lane's runs begin at `byte`.
  template <class Tile>
  TEGULA_DEVICE void load(Tile source, int top, int byte) {
    TEGULA_UNROLL
    for (int slot = 0; slot < 4; ++slot) {
      const Shared first = source.at(ColumnMap<16>::at(slot % 2), byte);
      runs[slot] = load_shared<Vector<uint32_t, run_words>>(
          first + static_cast<int>(source.at(top + slot / 2 * 8, 0).address - source.base.address));
    }
  }

  /// For a warp whose 64 columns are not codes. Stores rows of such columns in float16, in the order that `load_dealt`
  /// takes: column c goes to place 8 (c % 8) + c / 8. `corner` is the start of row 0.
  template <int Pitch, Half T>
  TEGULA_DEVICE static void store_dealt(Shared corner, const Operand<T, 16 * Warps, 64, Warps>& rows) {
    using Source = std::remove_cvref_t<decltype(rows)>;
    TEGULA_UNROLL
    for (int i = 0; i < Source::Rows::slots * Lanes::column_run; ++i) {
      const Row row = Source::Rows::at(i / Lanes::column_run);
      const auto column = [&](int group) {
        return Source::Columns::at(group * Lanes::column_run + i % Lanes::column_run);
      };
      Vector<uint32_t, run / 2> pairs;
      TEGULA_UNROLL
      for (int group = 0; group < run; group += 2)
        pairs[group / 2] = pack<f16>(rows(row, column(group)), rows(row, column(group + 1)));
      store_shared(corner + (row * Pitch + column(0) * int{sizeof(pairs)}), pairs);
    }
  }

  /// From the corner of 16 such rows to where this lane points `load_dealt`.
  template <int Pitch>
  TEGULA_DEVICE static int dealt_offset() {
    const int lane = lane_index();
    return ((lane & 7) + (lane >> 4) * 8) * Pitch + (lane & 8) * 2;
  }

  /// Such a warp's `widen`.
  TEGULA_DEVICE static void load_dealt(Target& target, int number, Shared own) {
    arch::load_matrices<true>(target.values[0], own + 32 * number);
  }

  /// Each pair passes through `finish(Column, pair)`.
  template <class Finish>
  TEGULA_DEVICE void widen(Target& target, int number, Finish finish) const {
    target.template for_each<2>([&](Row row, Column column) {
      const int index = index_of(number, row);
      const int word = index / Word::codes;
      const uint32_t zipped = permute_bytes(runs[column.slot][word], runs[column.slot + 1][word],
                                            Word::zip(index % Word::codes / Word::pairs));
      target.values[0][target.index(row, column) / 2] = finish(column, Word::widen_pair(zipped, index % Word::pairs));
    });
  }
};

}  // namespace tegula::tile
