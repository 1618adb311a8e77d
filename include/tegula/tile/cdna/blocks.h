// Blocks of 16 rows by 32 bytes on CDNA. A lane holds 8 neighbouring bytes of one row. nvidia/blocks.h says what each
// function does.
#pragma once

#include <bit>

#include "tegula/tile/shared.h"

namespace tegula::tile::detail {

constexpr int block_words = 2;

template <class Tile>
using Run = Vector<typename Tile::Element, 8 / sizeof(typename Tile::Element)>;

// Element `i` of this lane's run.
template <class Tile>
TEGULA_DEVICE Shared run_at(Tile tile, int row, int column, int i) {
  return tile.at(row + (lane_index() & 15), column + (lane_index() >> 4) * int{8 / sizeof(typename Tile::Element)} + i);
}

// Where this lane points a transposing load.
template <class Tile>
TEGULA_DEVICE Shared turned_run(Tile tile, int row, int column) {
  return tile.at(row + 4 * (lane_index() & 3), column + (lane_index() >> 2));
}

// `at(i)` gives this lane's `run_at`, and `turned()` its `turned_run`.
template <class Tile, class At, class Turned>
TEGULA_DEVICE void load_run(uint32_t* words, At at, Turned turned) {
  using T = typename Tile::Element;
  sync_warp();  // Lanes read what others have written, as with ldmatrix. On the chip this is no instruction.
  Run<Tile> run;
  if constexpr (!is_transposed<Tile>) {
    run = load_shared<Run<Tile>>(at(0));
  } else if (sizeof(T) == 2 && arch::chip().has_transposing_load) {
    run = std::bit_cast<Run<Tile>>(arch::load_transposing(turned()));
  } else {
    TEGULA_UNROLL
    for (int i = 0; i < int{8 / sizeof(T)}; ++i) run[i] = load_shared<T>(at(i));
  }
  const auto loaded = std::bit_cast<Vector<uint32_t, 2>>(run);
  words[0] = loaded[0];
  words[1] = loaded[1];
}

template <class Tile, class At>
TEGULA_DEVICE void store_run(At at, const uint32_t* words) {
  const auto run = std::bit_cast<Run<Tile>>(Vector<uint32_t, 2>{words[0], words[1]});
  sync_warp();
  if constexpr (is_transposed<Tile>) {
    TEGULA_UNROLL
    for (int i = 0; i < 4; ++i) store_shared(at(i), run[i]);
  } else {
    store_shared(at(0), run);
  }
  sync_warp();
}

template <class Tile>
TEGULA_DEVICE void load_block(uint32_t* words, Tile tile, int row, int column) {
  load_run<Tile>(
      words, [&](int i) { return run_at(tile, row, column, i); }, [&] { return turned_run(tile, row, column); });
}

template <class Tile>
TEGULA_DEVICE void load_right_block(uint32_t* words, Tile tile, int row, int column) {
  load_block(words, tile, row, column);
}

template <int Columns, class Tile>
TEGULA_DEVICE void store_block(Tile tile, const uint32_t* words, int row, int column) {
  store_run<Tile>([&](int i) { return run_at(tile, row, column, i); }, words);
}

template <class PairAt>
TEGULA_DEVICE uint32_t transposed_pair(int row, int column, PairAt pair_at) {
  const uint32_t selector = 0x5410 + 0x2222 * (row & 1);
  return permute_bytes(pair_at(column, row & ~1), pair_at(column + 1, row & ~1), selector);
}

/// Sums come out in the factors' own map, whatever the chip's `SumMap`, so that they can be a factor in turn. If MFMA
/// gives each lane a column, the factors change places. If a lane's four results are not neighbours, `b`'s rows move.
template <Half T>
TEGULA_DEVICE void multiply_blocks(float* sums, const uint32_t* a, const uint32_t* b) {
  const arch::SumMap map = arch::chip().sums;
  uint32_t right[] = {b[0], b[1]};
  if (map.element_step != 1) {
    const int row = lane_index() & 15;
    const int giver = (lane_index() & 48) + row / map.group_step % 4 * 4 + row / map.element_step % 4;
    for (uint32_t& word : right) word = shuffle(word, giver);
  }
  if (map.lanes_are_rows) {
    arch::mfma_16x16x16<T>(sums, a, right);
  } else {
    arch::mfma_16x16x16<T>(sums, right, a);
  }
}

}  // namespace tegula::tile::detail
