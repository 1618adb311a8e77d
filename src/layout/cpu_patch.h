// Patches: rectangles of a tensor that are small enough to stay in the first cache while they are moved and converted.
#pragma once

#include <cstring>

#include "cpu/convert.h"
#include "layout/problem.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

constexpr int patch_elements = 4096;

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

/// For a target that is contiguous along its rows and a source that is so down its columns: squares of 16-byte vectors.
template <int Size>
void copy_crosswise(Patch to, Patch from) {
  constexpr int side = 16 / Size;
  using Line =
      cpu::Vector<std::conditional_t<Size == 1, uint8_t, std::conditional_t<Size == 2, uint16_t, uint32_t>>, side>;
  const int rows = to.rows / side * side;
  const int columns = to.columns / side * side;
  for (int column = 0; column < columns; column += side) {
    for (int row = 0; row < rows; row += side) {
      Line lines[side];
#pragma GCC unroll 16
      for (int i = 0; i < side; ++i) std::memcpy(&lines[i], from.at(row, column + i), sizeof(Line));
      cpu::transpose_square(lines);
#pragma GCC unroll 16
      for (int i = 0; i < side; ++i) std::memcpy(to.at(row + i, column), &lines[i], sizeof(Line));
    }
  }
  copy_elements<Size>(to.part(0, columns, rows, to.columns - columns),
                      from.part(0, columns, rows, to.columns - columns));
  copy_elements<Size>(to.part(rows, 0, to.rows - rows, to.columns), from.part(rows, 0, to.rows - rows, to.columns));
}

/// Copies the bits of elements of `size` bytes between patches of one shape.
inline void copy_patch(Patch to, Patch from, int size) {
  const int64_t row_bytes = int64_t{to.columns} * size;
  if (to.column_stride == size && from.column_stride == size && row_bytes >= 16) {
    for (int row = 0; row < to.rows; ++row) std::memcpy(to.at(row, 0), from.at(row, 0), row_bytes);
    return;
  }
  if (to.column_stride != size) transpose_both(to, from);
  const bool crosswise = to.column_stride == size && from.row_stride == size;
  with_size(size, [&]<int Size>() { crosswise ? copy_crosswise<Size>(to, from) : copy_elements<Size>(to, from); });
}

/// One patch on its way, dense and row-major. The patch of a 4-bit format is one of bytes, so it is half as wide.
class Buffer {
 public:
  /// Copies through the buffer: a long stride on either side then touches each cache line once.
  void copy(Patch to, Patch from, int size) {
    if (to.column_stride != size || from.column_stride != size) {
      copy_patch(dense(from, size), from, size);
      from = dense(from, size);
    }
    copy_patch(to, from, size);
  }

  void read(Patch from, Format format) {
    const int size = ceil_div(width(format), 8);
    copy_patch(dense(from, size), from, size);
    with_type(format, [&](auto type) { decode<decltype(type)>(from.rows * from.columns); });
  }

  void write(Patch to, Format format) {
    const int size = ceil_div(width(format), 8);
    with_type(format, [&](auto type) { encode<decltype(type)>(to.rows * to.columns); });
    copy_patch(to, dense(to, size), size);
  }

  float* values() { return values_; }

 private:
  template <class Body>
  static void with_type(Format format, Body body) {
    if (width(format) == 32) return with_format<32>(format, body);
    if (width(format) == 16) return with_format<16>(format, body);
    return width(format) == 8 ? with_format<8>(format, body) : with_format<4>(format, body);
  }

  Patch dense(Patch like, int size) {
    return {reinterpret_cast<std::byte*>(&bits_), int64_t{like.columns} * size, size, like.rows, like.columns};
  }

  template <class T>
  void decode(int count) {
    if constexpr (std::same_as<T, float>) {
      std::copy_n(bits_.floats, count, values_);
    } else if constexpr (Half<T>) {
      for (int i = 0; i < count; i += cpu::lanes) {
        const cpu::Floats floats = cpu::widen<T>(bits_.halves[i / cpu::lanes]);
        std::memcpy(values_ + i, &floats, sizeof floats);
      }
    } else {
      constexpr int per_byte = 8 / T::width;
      for (int i = 0; i < count; ++i) {
        for (int j = 0; j < per_byte; ++j) values_[i * per_byte + j] = T::decode(bits_.bytes[i] >> (j * T::width));
      }
    }
  }

  // The vector instruction for bfloat16 flushes subnormals, so that format takes the scalar rule too.
  template <class T>
  void encode(int count) {
    if constexpr (std::same_as<T, float>) {
      for (int i = 0; i < count; ++i) bits_.floats[i] = with_plain_nan(values_[i]);
    } else if constexpr (std::same_as<T, bf16>) {
      for (int i = 0; i < count; ++i) bits_.shorts[i] = from_float<bf16>(values_[i]).bits;
    } else if constexpr (std::same_as<T, f16>) {
      for (int i = 0; i < count; ++i) values_[i] = with_plain_nan(values_[i]);
      for (int i = 0; i < count; i += cpu::lanes) {
        cpu::Floats floats;
        std::memcpy(&floats, values_ + i, sizeof floats);
        bits_.halves[i / cpu::lanes] = cpu::narrow<f16>(floats);
      }
    } else if constexpr (T::width == 8) {
      for (int i = 0; i < count; ++i) bits_.bytes[i] = from_float<T>(values_[i]).bits;
    } else {
      for (ptrdiff_t i = 0; i < count; ++i) bits_.bytes[i] = pack<T>(values_[2 * i], values_[2 * i + 1]);
    }
  }

  // Whole vectors are converted, so what lies past a patch must be defined.
  alignas(64) float values_[patch_elements]{};
  union {
    float floats[patch_elements];
    uint16_t shorts[patch_elements];
    cpu::Halves halves[patch_elements / cpu::lanes];
    uint8_t bytes[patch_elements];
  } bits_{};
};

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
