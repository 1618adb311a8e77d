// Addresses that a loop works out once. Short of registers, the compiler would derive each from the thread's index
// again at every use, which can be a third of a loop's instructions.
#pragma once

#include "tegula/tile/fragments.h"

namespace tegula::tile {

/// The same value, which the compiler can only keep. Whole warps call this.
TEGULA_DEVICE int kept(int value) { return shuffle(value, lane_index()); }
TEGULA_DEVICE Shared kept(Shared place) { return {static_cast<uint32_t>(kept(static_cast<int>(place.address)))}; }

namespace detail {

/// From one element of a tile to another, by constants that share no bit with the first's row and column. What the
/// step does within a panel's row commutes with the swizzle, and the rest becomes an instruction's offset.
template <class Tile>
TEGULA_DEVICE Shared moved(Shared place, int down, int right) {
  const int offset = Tile::offset(down, right);
  const int in_row = offset % Tile::swizzle_bytes;
  return Shared{place.address ^ in_row} + (offset - in_row);
}

}  // namespace detail

/// Whether blocks are moved as by `load` and `store`, or as by `load_right`.
enum class Factor : uint8_t { left, right };

/// A 16-bit shared tile, plain or transposed, as one kept address. Corners are constant multiples of 16.
template <class Tile, Factor Side = Factor::left>
class KeptTile {
  using T = typename Tile::Element;

 public:
  KeptTile() = default;

  TEGULA_DEVICE explicit KeptTile(Tile tile) : first_(kept(lane_place(tile))) {}

  /// For a tile that lies a multiple of its swizzle's bytes further on.
  TEGULA_DEVICE KeptTile operator+(int bytes) const {
    KeptTile moved;
    moved.first_ = first_ + bytes;
    return moved;
  }

  template <int Rows, int Columns>
  TEGULA_DEVICE void load(Operand<T, Rows, Columns>& target, int row = 0, int column = 0) const {
    detail::for_each_block<Rows, Columns / 16, 1>([&](int strip, int top, int block) {
      load_block(&target.values[strip][detail::block_words * block], row + top, column + 16 * block);
    });
  }

  template <int Rows, int Columns>
    requires(Side == Factor::left)
  TEGULA_DEVICE void store(const Operand<T, Rows, Columns>& source, int row = 0, int column = 0) const {
    detail::for_each_block<Rows, Columns / 16, 1>([&](int strip, int top, int block) {
      store_block(&source.values[strip][detail::block_words * block], row + top, column + 16 * block);
    });
  }

 private:
#if TEGULA_CDNA
  TEGULA_DEVICE static Shared lane_place(Tile tile) { return detail::run_at(tile, 0, 0, 0); }

  TEGULA_DEVICE void load_block(uint32_t* words, int row, int column) const {
    const auto turned = [&] {
      const uint32_t further = detail::turned_run(Tile{}, 0, 0).address - lane_place({}).address;
      return (*this + static_cast<int>(further)).at(row, column);
    };
    detail::load_run<Tile>(words, [&](int i) { return at(row, column + i); }, turned);
  }

  TEGULA_DEVICE void store_block(const uint32_t* words, int row, int column) const {
    detail::store_run<Tile>([&](int i) { return at(row, column + i); }, words);
  }
#else
  TEGULA_DEVICE static Shared lane_place(Tile tile) {
    const int lane = lane_index();
    return detail::matrix_row(tile, 0, 0, Side == Factor::left ? lane : detail::right_factor_lane(lane));
  }

  TEGULA_DEVICE void load_block(uint32_t* words, int row, int column) const {
    arch::load_matrices<is_transposed<Tile>>(words, at(row, column));
    if constexpr (Side == Factor::right) std::swap(words[1], words[2]);
  }

  TEGULA_DEVICE void store_block(const uint32_t* words, int row, int column) const {
    arch::store_matrices<is_transposed<Tile>, 4>(at(row, column), words);
  }
#endif

  [[nodiscard]] TEGULA_DEVICE Shared at(int row, int column) const {
    if constexpr (is_transposed<Tile>) {
      return detail::moved<decltype(Tile::stored)>(first_, column, row);
    } else {
      return detail::moved<Tile>(first_, row, column);
    }
  }

  Shared first_{};
};

/// The same for a float32 tile, of which each of `Warps` warps loads its strip. A lane takes its neighbouring floats in
/// one access: on NVIDIA GPUs, that is a third of `load`'s instructions, for twice its passes through the banks.
template <class Tile, int Warps>
class KeptFloats {
 public:
  TEGULA_DEVICE explicit KeptFloats(Tile tile)
      : first_(kept(tile.at(RowMap<Tile::rows, Warps>::at(0), ColumnMap<Tile::columns>::at(0)))) {}

  /// From the tile that lies a multiple of its swizzle's bytes `further` on.
  template <int Columns>
  TEGULA_DEVICE void load(Accumulator<Warps * Lanes::strip_rows, Columns, Warps>& target, int further,
                          int column) const {
    target.template for_each<Lanes::column_run>([&](Row row, Column first) {
      const auto run = load_shared<Vector<float, Lanes::column_run>>(
          detail::moved<Tile>(first_ + further, Lanes::row(0, row.slot), column + Lanes::column(0, first.slot)));
      TEGULA_UNROLL
      for (int i = 0; i < Lanes::column_run; ++i) target(row, Column{first + i, first.slot + i}) = run[i];
    });
  }

 private:
  Shared first_;
};

}  // namespace tegula::tile
