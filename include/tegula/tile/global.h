// Views of global memory: a tensor of any rank, and a window on two of its axes that knows where the tensor ends.
#pragma once

#include <array>
#include <type_traits>

#include "tegula/tile/arch/target.h"

namespace tegula::tile {

/// A corner of a row-major global matrix, and how much of the matrix lies beyond it. Nothing past that is touched.
/// Rows and columns count from the corner, and are never negative.
template <class T>
struct Window {
  using Value = std::remove_const_t<T>;

  T* corner;
  int64_t row_stride;
  int rows;
  int columns;

  [[nodiscard]] TEGULA_DEVICE T* at(int row, int column) const { return corner + row * row_stride + column; }

  /// It may move past the matrix's end, and back, but not to before the matrix's start.
  [[nodiscard]] TEGULA_DEVICE Window moved(int down, int right) const {
    return {at(down, right), row_stride, rows - down, columns - right};
  }

  [[nodiscard]] TEGULA_DEVICE bool contains(int row, int column) const { return row < rows && column < columns; }

  /// How many of the `count` elements from a place on lie inside.
  [[nodiscard]] TEGULA_DEVICE int inside(int row, int column, int count) const {
    const int left = columns - column;
    return row >= rows || left < 0 ? 0 : left < count ? left : count;
  }

  [[nodiscard]] TEGULA_DEVICE Value load(int row, int column, Value outside = {}) const {
    return contains(row, column) ? load_global<Value>(at(row, column)) : outside;
  }

  TEGULA_DEVICE void store(int row, int column, Value value) const {
    if (contains(row, column)) store_global(at(row, column), value);
  }
};

/// The sizes and strides of a global tensor, in elements, outermost axis first. The last stride is 1.
template <class T, int Rank>
struct GlobalView {
  T* data;
  std::array<int64_t, Rank> sizes;
  std::array<int64_t, Rank> strides;

  /// The window at `corner`, whose rows run along `row_axis` and whose columns run along the last axis. It is empty if
  /// the corner lies past the tensor's end on any axis, and reaches at most 2^31 - 1 elements along each.
  [[nodiscard]] TEGULA_HOST_DEVICE Window<T> window(const int64_t (&corner)[Rank], int row_axis = Rank - 2) const {
    static_assert(Rank >= 2, "a window needs a tensor with at least two axes");
    constexpr int nowhere = INT32_MIN / 2;  // No move brings this back inside, and none overflows it.
    Window<T> window{data, 0, 0, 0};
    bool inside = true;
    TEGULA_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      const int64_t left = sizes[axis] - corner[axis];
      const auto reach = static_cast<int>(left > INT32_MAX ? INT32_MAX : left < nowhere ? nowhere : left);
      window.corner += corner[axis] * strides[axis];
      if (axis == row_axis) {
        window.row_stride = strides[axis];
        window.rows = reach;
      } else if (axis == Rank - 1) {
        window.columns = reach;
      } else if (left <= 0) {
        inside = false;
      }
    }
    if (!inside) window.rows = nowhere;
    return window;
  }

  /// TMA takes a tensor that is not empty, whose address and strides are multiples of 16 bytes.
  [[nodiscard]] bool suits_tma() const {
    for (int axis = 0; axis < Rank; ++axis) {
      if (sizes[axis] <= 0 || sizes[axis] > INT32_MAX) return false;
      const int64_t bytes = strides[axis] * int64_t{sizeof(T)};
      const bool legal = axis == Rank - 1 ? strides[axis] == 1 : bytes >= 0 && bytes % 16 == 0 && bytes < (1LL << 40);
      if (!legal && sizes[axis] > 1) return false;
    }
    return reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }
};

/// A view that is only read, or that only TMA writes.
template <class T, int Rank>
using GlobalTensor = GlobalView<const T, Rank>;

}  // namespace tegula::tile
