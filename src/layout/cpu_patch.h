// Patches: rectangles of a tensor that are small enough to stay in a cache while they are moved and converted.
#pragma once

#include <cstring>

#include "cpu/codes.h"
#include "layout/problem.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

struct Patch {
  std::byte* corner;
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int columns;

  [[nodiscard]] std::byte* at(int row, int column) const { return corner + row * row_stride + column * column_stride; }

  [[nodiscard]] Patch part(int row, int column, int part_rows, int part_columns) const {
    return {at(row, column), row_stride, column_stride, part_rows, part_columns};
  }

  [[nodiscard]] bool is_one_run() const { return row_stride == columns * column_stride; }
};

/// A copy between the two stays the same copy.
inline void transpose_both(Patch& to, Patch& from) {
  for (Patch* patch : {&to, &from}) {
    std::swap(patch->row_stride, patch->column_stride);
    std::swap(patch->rows, patch->columns);
  }
}

template <int Size>
void copy_elements(Patch to, Patch from) {
  if (to.rows > to.columns) transpose_both(to, from);
  for (int row = 0; row < to.rows; ++row) {
    for (int column = 0; column < to.columns; ++column) std::memcpy(to.at(row, column), from.at(row, column), Size);
  }
}

/// Copies to a target that is contiguous along its rows from a source that is so down its columns, in squares whose
/// sides are vectors of `Bytes`.
template <int Size, int Bytes>
struct Crosswise {
  using Element = std::conditional_t<Size == 1, uint8_t, std::conditional_t<Size == 2, uint16_t, uint32_t>>;
  using Line = cpu::Vector<Element, Bytes / Size>;
  using Pieces = cpu::Vector<uint64_t, Bytes / 8>;

  static constexpr int side = Bytes / Size;
  static constexpr int pieces = Bytes / 16;
  static constexpr int piece_side = 16 / Size;

  [[gnu::noinline]] static void copy(Patch to, Patch from) {
    if constexpr (pieces == 1) {
      if (to.rows < side || to.columns < side) {
        copy_thin(to, from);
        return;
      }
    }
    const int rows = to.rows / side * side;
    const int columns = to.columns / side * side;
    for (int column = 0; column < columns && rows > 0; column += side) {
      // The source's next strip is fetched in the order in which it lies.
      int ahead = column + side;
      int offset = 0;
      const auto prefetch = [&] {
        if (pieces == 1 && cpu::lanes > 4) return;
        cpu::prefetch(address_of(from.corner) + ahead * from.column_stride + offset);
        offset += Bytes;
        if (offset == rows * Size) offset = 0, ++ahead;
      };
      for (int row = 0; row < rows; row += side) {
        square([&](int i) { return prefetch(), cpu::load_unaligned<Line>(from.at(row, column + i)); },
               [&](int i, auto line) { std::memcpy(to.at(row + i, column), &line, Bytes); });
      }
    }
    const auto copy_rest = [&](int row, int column, int height, int breadth) {
      if (height == 0 || breadth == 0) return;
      constexpr auto narrower = pieces > 1 ? Crosswise<Size, 16>::copy : copy_elements<Size>;
      narrower(to.part(row, column, height, breadth), from.part(row, column, height, breadth));
    };
    copy_rest(0, columns, rows, to.columns - columns);
    copy_rest(rows, 0, to.rows - rows, to.columns);
  }

 private:
  // Transposes within pieces of 16 bytes, and then the pieces.
  template <class Load, class Store>
  [[gnu::always_inline]] static void square(Load load, Store store) {
    Line lines[pieces][piece_side];
#pragma GCC unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      Line own[piece_side];
#pragma GCC unroll 16
      for (int i = 0; i < piece_side; ++i) own[i] = load(piece * piece_side + i);
      cpu::transpose_square(own, [](auto part, Line a, Line b) { return cpu::interleave<part, 16>(a, b); });
#pragma GCC unroll 16
      for (int i = 0; i < piece_side; ++i) lines[piece][i] = own[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < piece_side; ++i) {
      Pieces across[pieces];
#pragma GCC unroll 4
      for (int piece = 0; piece < pieces; ++piece) across[piece] = std::bit_cast<Pieces>(lines[piece][i]);
      if constexpr (pieces > 1) {
        cpu::transpose_square(across, [](auto part, Pieces a, Pieces b) {
          return cpu::shuffle(
              a, b, [](int k) { return decltype(part){} * pieces + k / 4 * 2 + k % 2 + k / 2 % 2 * 2 * pieces; });
        });
      }
#pragma GCC unroll 4
      for (int piece = 0; piece < pieces; ++piece) store(piece * piece_side + i, across[piece]);
    }
  }

  // Where lines that are shorter than a vector lie end to end, as an image's channels do, vectors overlap the lines
  // that follow. So the last few are left to single elements.
  static void copy_thin(Patch to, Patch from) {
    int row = 0;
    int column = 0;
    if (to.columns < side && to.is_one_run()) {
      for (; row + 2 * side <= to.rows; row += side) {
        square([&](int i) { return cpu::load_unaligned<Line>(from.at(row, std::min(i, to.columns - 1))); },
               [&](int i, auto line) { std::memcpy(to.at(row + i, 0), &line, Bytes); });
      }
    } else if (to.rows < side && from.column_stride == to.rows * Size) {
      for (; column + 2 * side <= to.columns; column += side) {
        square([&](int i) { return cpu::load_unaligned<Line>(from.at(0, column + i)); },
               [&](int i, auto line) {
                 if (i < to.rows) std::memcpy(to.at(i, column), &line, Bytes);
               });
      }
    }
    copy_elements<Size>(to.part(row, column, to.rows - row, to.columns - column),
                        from.part(row, column, to.rows - row, to.columns - column));
  }
};

/// Copies the bits of elements of `size` bytes between patches of one shape.
inline void copy_patch(Patch to, Patch from, int size) {
  const int64_t row_bytes = int64_t{to.columns} * size;
  if (to.column_stride == size && from.column_stride == size && row_bytes >= 16) {
    for (int row = 0; row < to.rows; ++row) std::memcpy(to.at(row, 0), from.at(row, 0), row_bytes);
    return;
  }
  if (to.column_stride != size) transpose_both(to, from);
  const bool crosswise = to.column_stride == size && from.row_stride == size;
  with_size(size, [&]<int Size>() {
    crosswise ? Crosswise<Size, sizeof(cpu::Floats)>::copy(to, from) : copy_elements<Size>(to, from);
  });
}

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
