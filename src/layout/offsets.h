// Where an entry of a many-axis grid lies in each of several tensors.
#pragma once

#include <array>

#include "tegula/math/divider.h"
#include "tegula/tensor.h"

namespace tegula::layout {

/// Entries are numbered with the first axis fastest. An offset is `index * first`, plus a correction each time that an
/// axis wraps around: one independent division for each axis, and none for axes that continue the one before.
template <int Tensors>
struct Offsets {
  using Each = std::array<int64_t, Tensors>;

  struct Wrap {
    Divider period;
    Each correction;
  };

  int64_t count = 1;  ///< Entries in the grid. Offsets are right only if this is at most `Divider::most`.
  Each first{};
  int wraps = 0;
  Wrap wrap[Tensor::max_rank]{};
  Each beyond{};  ///< The strides of an axis that would continue the last.

  /// Adds a slower axis.
  void append(int64_t size, const Each& strides) {
    if (size == 1) return;
    if (count == 1) {
      first = strides;
    } else if (strides != beyond && count <= Divider::most) {
      wrap[wraps].period = Divider(count);
      for (int i = 0; i < Tensors; ++i) wrap[wraps].correction[i] = strides[i] - beyond[i];
      ++wraps;
    }
    for (int i = 0; i < Tensors; ++i) beyond[i] = strides[i] * size;
    count *= size;
  }

  TEGULA_HOST_DEVICE Each operator()(int index) const {
    Each offsets;
    TEGULA_UNROLL
    for (int i = 0; i < Tensors; ++i) offsets[i] = first[i] * static_cast<uint32_t>(index);
    TEGULA_NO_UNROLL
    for (int axis = 0; axis < wraps; ++axis) {
      const auto times = static_cast<uint32_t>(wrap[axis].period.quotient(index));
      TEGULA_UNROLL
      for (int i = 0; i < Tensors; ++i) offsets[i] += wrap[axis].correction[i] * times;
    }
    return offsets;
  }
};

}  // namespace tegula::layout
