// Checks and views of tensors whose leading axes are [batch, queries] or, ragged, one axis of tokens.
#pragma once

#include <algorithm>

#include "runtime/check.h"
#include "runtime/view.h"

namespace tegula::mla {

/// A view whose missing leading axis, if it has one, has stride 0.
template <int Rank>
View<Rank> view_with_batch(const Tensor& tensor) {
  View<Rank> view(tensor);
  if (tensor.rank < Rank) {
    std::shift_right(view.strides, view.strides + Rank, 1);
    view.strides[0] = 0;
  }
  return view;
}

/// The view of a tensor that lacks its second axis.
template <int Rank>
View<Rank> with_unit_axis(const Tensor& tensor) {
  View<Rank> view = view_with_batch<Rank>(tensor);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

struct QueryAxes {
  bool one_axis;
  bool sparse = false;  ///< Then one axis of tokens is a batch, with a query each.
  int64_t batch = -1;
  int64_t queries = -1;

  /// Takes the sizes from a tensor that has passed `expect`.
  void read_sizes(const Tensor& tensor) {
    if (!one_axis) batch = tensor.shape[0];
    queries = tensor.shape[one_axis ? 0 : 1];
  }

  template <class... Axes>
  void expect(Argument& argument, Axes... rest) const {
    if (one_axis) {
      argument.shape({{"tokens", queries}, rest...});
    } else {
      argument.shape({{"batch", batch}, {"queries", queries}, rest...});
    }
  }

  template <int Rank>
  [[nodiscard]] View<Rank> view(const Tensor& tensor) const {
    return one_axis && sparse ? with_unit_axis<Rank>(tensor) : view_with_batch<Rank>(tensor);
  }
};

inline int64_t size_from_end(const Tensor& tensor, int axis) { return tensor.shape[tensor.rank - 1 - axis]; }

}  // namespace tegula::mla
