#include "runtime/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace tegula {
namespace {

// The bytes that a tensor reaches if its axes stay at 0 wherever `moves(stride)` is false. Strides are in bytes.
template <class Moves>
AddressRange reach(const Tensor& tensor, Moves moves) {
  const int size = size_of(tensor.dtype);
  const auto first = reinterpret_cast<intptr_t>(tensor.data);
  AddressRange range{first, first + size};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {0, 0};
    const int64_t stride = tensor.strides[axis] * size;
    if (moves(stride)) (stride < 0 ? range.begin : range.end) += (tensor.shape[axis] - 1) * stride;
  }
  return range;
}

// Whether two tensors keep to different columns when memory is cut into lines of `period` bytes.
bool interleave(const Tensor& a, const Tensor& b, int64_t period) {
  const auto changes_column = [&](int64_t stride) { return stride % period != 0; };
  const AddressRange first = reach(a, changes_column);
  const AddressRange second = reach(b, changes_column);
  const int64_t distance = ((second.begin - first.begin) % period + period) % period;
  return first.end - first.begin <= distance && second.end - second.begin <= period - distance;
}

}  // namespace

AddressRange address_range(const Tensor& tensor) {
  return reach(tensor, [](int64_t /*stride*/) { return true; });
}

bool overlap(const Tensor& a, const Tensor& b) {
  if (!address_range(a).meets(address_range(b))) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    const int64_t period = std::abs(a.strides[axis]) * size_of(a.dtype);
    if (period > 0 && interleave(a, b, period)) return false;
  }
  return true;
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  std::array<std::pair<int64_t, int64_t>, Tensor::max_rank> axes;
  for (int axis = 0; axis < tensor.rank; ++axis) axes[axis] = {std::abs(tensor.strides[axis]), tensor.shape[axis]};
  const auto used = std::span(axes).first(tensor.rank);
  std::ranges::sort(used);
  int64_t span = 1;
  for (const auto& [stride, size] : used) {
    if (size > 1 && stride < span) return true;
    span += (size - 1) * stride;
  }
  return false;
}

}  // namespace tegula
