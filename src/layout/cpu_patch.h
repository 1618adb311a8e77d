// Patches: rectangles of a tensor that are small enough to stay in a cache while they are moved and converted.
#pragma once

#include <cstring>

#include "cpu/codes.h"
#include "cpu/prefetch.h"
#include "layout/problem.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

constexpr int line_bytes = cpu::cache_line;
constexpr int patch_bytes = 16 << 10;  ///< Of values.

struct Shape {
  int64_t rows;
  int64_t columns;

  bool operator==(const Shape&) const = default;
};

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

inline Patch dense(std::byte* memory, Patch like, int size, int padding = 0) {
  return {memory, int64_t{like.columns} * size + padding, size, like.rows, like.columns};
}

/// Work that goes on during a transposition, and that is told of each few hundred values that have been moved.
class Background {
 public:
  virtual void advance(int values) = 0;

 protected:
  ~Background() = default;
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

  static constexpr int side = Bytes / Size;
  static constexpr int pieces = Bytes / 16;
  static constexpr int piece_side = 16 / Size;

  [[gnu::noinline]] static void copy(Patch to, Patch from, Background* background) {
    if constexpr (pieces == 1) {
      if (to.rows < side || to.columns < side) {
        copy_thin(to, from);
        return;
      }
    }
    const int rows = to.rows / side * side;
    const int columns = to.columns / side * side;
    for (int column = 0; column < columns && rows > 0; column += side) {
      for (int row = 0; row < rows; row += side) {
        square(to.at(row, column), to.row_stride, from.at(row, column), from.column_stride, background);
      }
    }
    const auto copy_rest = [&](int row, int column, int height, int breadth) {
      if (height == 0 || breadth == 0) return;
      const Patch target = to.part(row, column, height, breadth);
      const Patch source = from.part(row, column, height, breadth);
      if constexpr (pieces > 1) {
        Crosswise<Size, 16>::copy(target, source, background);
      } else {
        copy_elements<Size>(target, source);
      }
    };
    copy_rest(0, columns, rows, to.columns - columns);
    copy_rest(rows, 0, to.rows - rows, to.columns);
  }

 private:
  // Transposes within pieces of 16 bytes, and then the pieces. Inlined, it would keep a pointer for every line.
  [[gnu::noinline]] static void square(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                                       Background* background = nullptr) {
    Line lines[pieces][piece_side];
#pragma GCC unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      Line own[piece_side];
#pragma GCC unroll 16
      for (int i = 0; i < piece_side; ++i, from += from_stride) own[i] = cpu::load_unaligned<Line>(from);
      cpu::transpose_square(own, [](auto part, Line a, Line b) { return cpu::interleave<part, 16>(a, b); });
#pragma GCC unroll 16
      for (int i = 0; i < piece_side; ++i) lines[piece][i] = own[i];
      if (background != nullptr) background->advance(piece_side * side);
    }
#pragma GCC unroll 2
    for (int i = 0; i < piece_side; ++i, to += to_stride) {
      Line across[pieces];
#pragma GCC unroll 4
      for (int piece = 0; piece < pieces; ++piece) across[piece] = lines[piece][i];
      cpu::transpose_pieces(across);
#pragma GCC unroll 4
      for (int piece = 0; piece < pieces; ++piece)
        std::memcpy(to + piece * piece_side * to_stride, &across[piece], Bytes);
    }
  }

  // Lines that are shorter than a vector often lie end to end, as an image's channels do.
  static void copy_thin(Patch to, Patch from) {
    if (to.columns > 1 && to.columns < side && to.is_one_run()) {
      copy_planes<true>(to, from);
    } else if (to.rows > 1 && to.rows < side && from.column_stride == to.rows * Size) {
      transpose_both(to, from);
      copy_planes<false>(to, from);
    } else {
      copy_elements<Size>(to, from);
    }
  }

  // A plane is a column. With more than a few, squares overlap the lines that follow, so the last are left to elements.
  template <bool Joins>
  static void copy_planes(Patch to, Patch from) {
    const int planes = to.columns;
    if (planes <= 4) {
      const auto run = planes == 2 ? weave<2, Joins> : planes == 3 ? weave<3, Joins> : weave<4, Joins>;
      run(to.corner, from.corner, (Joins ? from : to).column_stride, to.rows);
      return;
    }
    std::byte lines[side][Bytes] = {};
    int row = 0;
    for (; row + 2 * side <= to.rows; row += side) {
      for (int i = 0; Joins && i < planes; ++i) std::memcpy(lines[i], from.at(row, i), Bytes);
      Joins ? square(to.at(row, 0), to.row_stride, &lines[0][0], Bytes)
            : square(&lines[0][0], Bytes, from.at(row, 0), from.row_stride);
      for (int i = 0; !Joins && i < planes; ++i) std::memcpy(to.at(row, i), lines[i], Bytes);
    }
    copy_elements<Size>(to.part(row, 0, to.rows - row, planes), from.part(row, 0, to.rows - row, planes));
  }

  // Joins planes that are `stride` apart into one run, or parts it into them. Compilers vectorize this.
  template <int Count, bool Joins>
  [[gnu::noinline]] static void weave(std::byte* to, const std::byte* from, int64_t stride, int64_t length) {
#pragma GCC ivdep
    for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 4
      for (int plane = 0; plane < Count; ++plane) {
        const int64_t joined = (i * Count + plane) * Size;
        const int64_t apart = plane * stride + i * Size;
        std::memcpy(to + (Joins ? joined : apart), from + (Joins ? apart : joined), Size);
      }
    }
  }
};

/// Copies the bits of elements of `size` bytes between patches of one shape.
[[gnu::noinline]] inline void copy_patch(Patch to, Patch from, int size, Background* background = nullptr) {
  const int64_t row_bytes = int64_t{to.columns} * size;
  if (to.column_stride == size && from.column_stride == size && row_bytes >= 16) {
    for (int row = 0; row < to.rows; ++row) std::memcpy(to.at(row, 0), from.at(row, 0), row_bytes);
    return;
  }
  if (to.column_stride != size) transpose_both(to, from);
  const bool crosswise = to.column_stride == size && from.row_stride == size;
  with_size(size, [&]<int Size>() {
    crosswise ? Crosswise<Size, sizeof(cpu::Floats)>::copy(to, from, background) : copy_elements<Size>(to, from);
  });
}

/// Prefetches a patch that is dense down its columns. It goes along a few of them at once, which memory serves faster
/// than one.
class Ahead {
 public:
  Ahead() = default;
  explicit Ahead(Patch patch)
      : start_(address_of(patch.corner)),
        stride_(patch.column_stride),
        run_(patch.rows * patch.row_stride),
        columns_(patch.columns) {
    if (run_ == stride_) stride_ = run_ = ceil_div(run_ * std::exchange(columns_, ways), ways);
    if ((start_ | stride_) % line_bytes != 0) run_ += line_bytes - 1;
  }

  [[gnu::always_inline]] void advance(int64_t bytes) {
    int64_t offset = offset_;
    int64_t credit = credit_ + bytes;
    while (credit > 0 && columns_ > 0) {
      const int count = std::min(ways, columns_);
      for (int way = 0; way < ways; ++way) {
        if (way < count) cpu::prefetch(start_ + way * stride_ + offset);
      }
      credit -= count * line_bytes;
      offset += line_bytes;
      if (offset >= run_) {
        offset = 0;
        start_ += ways * stride_;
        columns_ -= ways;
      }
    }
    offset_ = offset;
    credit_ = credit;
  }

  void finish() { advance(run_ * columns_ + int64_t{line_bytes} * columns_); }

 private:
  static constexpr int ways = 4;

  int64_t start_ = 0;
  int64_t stride_ = 0;
  int64_t run_ = 0;
  int columns_ = 0;  ///< That are left.
  int64_t offset_ = 0;
  int64_t credit_ = 0;
};

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
