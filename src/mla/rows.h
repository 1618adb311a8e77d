// Checks and views of tensors whose leading axes are [batch, queries] or, ragged, one axis of tokens.
#pragma once

#include <algorithm>

#include "runtime/check.h"
#include "runtime/view.h"

namespace tegula::mla {

struct QueryAxes {
  bool ragged;
  int64_t batch = -1;
  int64_t queries = -1;

  /// Takes the sizes from a tensor that has passed `expect`.
  void read_sizes(const Tensor& tensor) {
    if (!ragged) batch = tensor.shape[0];
    queries = tensor.shape[ragged ? 0 : 1];
  }

  template <class... Axes>
  void expect(Argument& argument, Axes... rest) const {
    if (ragged) {
      argument.shape({{"tokens", queries}, rest...});
    } else {
      argument.shape({{"batch", batch}, {"queries", queries}, rest...});
    }
  }
};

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

inline int64_t size_from_end(const Tensor& tensor, int axis) { return tensor.shape[tensor.rank - 1 - axis]; }

}  // namespace tegula::mla
