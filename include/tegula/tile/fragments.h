// Moves between shared memory and registers. Whole warps call these.
#pragma once

#include "tegula/tile/blocks.h"
#include "tegula/tile/registers.h"

namespace tegula::tile {
namespace detail {

template <class T, int Rows, int Columns, class Tile>
TEGULA_DEVICE void check_part() {
  static_assert(std::same_as<T, typename Tile::Element>, "a register tile must have its shared tile's element type");
  static_assert(Rows <= Tile::rows && Columns <= Tile::columns, "a register tile must fit in its shared tile");
}

// Calls `visit(strip, its first row, block)` for `Blocks` blocks in each of this warp's strips.
template <int Rows, int Blocks, int Warps, class Visit>
TEGULA_DEVICE void for_each_block(Visit visit) {
  TEGULA_UNROLL
  for (int strip = 0; strip < RowMap<Rows, Warps>::strips; ++strip) {
    const int top = RowMap<Rows, Warps>::strip_start(strip);
    TEGULA_UNROLL
    for (int block = 0; block < Blocks; ++block) visit(strip, top, block);
  }
}

// Which of a lane's two neighbouring floats it moves first. The swizzle puts an odd row's 32 bytes in the same banks
// as the row above, so one takes the even words while the other takes the odd ones.
template <class Tile>
TEGULA_DEVICE int first_of_pair(int row) {
  return is_transposed<Tile> ? 0 : row & 1;
}

}  // namespace detail

/// Loads the part of a shared tile, plain or transposed, whose corner is at multiples of 8.
template <Half T, int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void load(Operand<T, Rows, Columns, Warps>& target, Tile source, int row = 0, int column = 0) {
  detail::check_part<T, Rows, Columns, Tile>();
  static_assert(Columns % 16 == 0, "an operand is loaded 16 columns at a time");
  detail::for_each_block<Rows, Columns / 16, Warps>([&](int strip, int top, int block) {
    detail::load_block(&target.values[strip][detail::block_words * block], source, row + top, column + 16 * block);
  });
}

/// `load` for the right factor of `mma`. The result is the same, but NVIDIA GPUs need not move it between registers.
template <Half T, int Rows, int Columns, class Tile>
TEGULA_DEVICE void load_right(Operand<T, Rows, Columns>& target, Tile source, int row = 0, int column = 0) {
  detail::check_part<T, Rows, Columns, Tile>();
  static_assert(Columns % 16 == 0, "an operand is loaded 16 columns at a time");
  detail::for_each_block<Rows, Columns / 16, 1>([&](int strip, int top, int block) {
    uint32_t* words = &target.values[strip][detail::block_words * block];
    detail::load_right_block(words, source, row + top, column + 16 * block);
  });
}

/// The reverse of `load`.
template <Half T, int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void store(Tile target, const Operand<T, Rows, Columns, Warps>& source, int row = 0, int column = 0) {
  detail::check_part<T, Rows, Columns, Tile>();
  detail::for_each_block<Rows, (Columns + 8) / 16, Warps>([&](int strip, int top, int block) {
    const uint32_t* words = &source.values[strip][detail::block_words * block];
    if (block < Columns / 16) {
      detail::store_block<16>(target, words, row + top, column + 16 * block);
    } else {
      detail::store_block<8>(target, words, row + top, column + 16 * block);
    }
  });
}

/// Loads a part of a float32 shared tile, plain or transposed.
template <int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void load(Accumulator<Rows, Columns, Warps>& target, Tile source, int row = 0, int column = 0) {
  detail::check_part<float, Rows, Columns, Tile>();
  for_each_pair(target, [&](int down, int right, float& first, float& second) {
    const int lead = detail::first_of_pair<Tile>(down);
    const auto one = load_shared<float>(source.at(row + down, column + right + lead));
    const auto other = load_shared<float>(source.at(row + down, column + right + 1 - lead));
    first = lead == 0 ? one : other;
    second = lead == 0 ? other : one;
  });
}

template <int Rows, int Columns, int Warps, class Tile>
TEGULA_DEVICE void store(Tile target, const Accumulator<Rows, Columns, Warps>& source, int row = 0, int column = 0) {
  detail::check_part<float, Rows, Columns, Tile>();
  source.template for_each<2>([&](Row down, Column right) {
    const int lead = detail::first_of_pair<Tile>(down);
    const float first = source(down, right);
    const float second = source(down, Column{right + 1, right.slot + 1});
    store_shared(target.at(row + down, column + right + lead), lead == 0 ? first : second);
    store_shared(target.at(row + down, column + right + 1 - lead), lead == 0 ? second : first);
  });
}

template <int Rows, int Warps>
TEGULA_DEVICE void load(PerRow<Rows, Warps>& target, SharedArray<float> source) {
  for_each(target, [&](Row row, float& value) { value = source.load(row); });
}

/// `source` is aligned to a lane's run of columns: 8 bytes on NVIDIA GPUs, 16 on CDNA.
template <int Columns>
TEGULA_DEVICE void load(PerColumn<Columns>& target, SharedArray<float> source) {
  TEGULA_UNROLL
  for (int slot = 0; slot < ColumnMap<Columns>::slots; slot += Lanes::column_run) {
    const auto run = load_shared<Vector<float, Lanes::column_run>>(source.at(ColumnMap<Columns>::at(slot)));
    TEGULA_UNROLL
    for (int i = 0; i < Lanes::column_run; ++i) target.values[slot + i] = run[i];
  }
}

}  // namespace tegula::tile
