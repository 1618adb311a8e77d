#include "runtime/check.h"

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

// True unless each axis steps over everything that the axes with smaller strides span.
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

template <class Items, class Print>
std::string join(const Items& items, std::string_view separator, Print print) {
  std::ostringstream out;
  std::string_view before;
  for (const auto& item : items) print(out << std::exchange(before, separator), item);
  return out.str();
}

constexpr auto print_plain = [](std::ostream& out, const auto& item) { out << item; };

}  // namespace

std::ostream& operator<<(std::ostream& out, List list) {
  return out << '[' << join(list.values, ", ", print_plain) << ']';
}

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

Argument& Argument::dtype(std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, tensor_.dtype) == allowed.end()) {
    refuse("must have dtype ", join(allowed, " or ", print_plain), ", found ", tensor_.dtype);
  }
  return *this;
}

Argument& Argument::shape(std::initializer_list<Axis> axes) {
  const auto fits = [](Axis axis, int64_t size) { return axis.size < 0 || axis.size == size; };
  if (!std::ranges::equal(axes, shape_of(tensor_).values, fits)) {
    const auto print = [](std::ostream& out, Axis axis) {
      out << axis.name;
      if (axis.size >= 0) out << '=' << axis.size;
    };
    refuse("must have shape [", join(axes, ", ", print), "], found ", shape_of(tensor_));
  }
  return *this;
}

Argument& Argument::contiguous() {
  if (!tensor_.is_contiguous()) {
    refuse("must be contiguous, found strides ", strides_of(tensor_), " for shape ", shape_of(tensor_));
  }
  return *this;
}

Argument& Argument::contiguous_last_axis() {
  const int last = tensor_.rank - 1;
  if (last >= 0 && tensor_.shape[last] > 1 && tensor_.strides[last] != 1 && tensor_.elements() > 0) {
    refuse("must have stride 1 on its last axis, found strides ", strides_of(tensor_));
  }
  return *this;
}

Argument& Argument::writable() {
  if (may_overlap_itself(tensor_)) {
    refuse("is written, so its elements must not share memory; found strides ", strides_of(tensor_), " for shape ",
           shape_of(tensor_));
  }
  return *this;
}

Argument& Argument::apart_from(std::string_view other_name, const Tensor& other) {
  if (overlap(tensor_, other)) refuse("must not overlap ", other_name, ", found that they share memory");
  return *this;
}

Argument Checker::operator()(std::string_view name, const Tensor& tensor) const {
  Argument argument(operation_, name, tensor);
  if (tensor.device != device_) {
    argument.refuse("must be on ", device_, " like ", leader_name_, ", found ", tensor.device);
  }
  if (tensor.data == nullptr && tensor.elements() > 0) argument.refuse("must point to memory, found a null pointer");
  return argument;
}

}  // namespace tegula
