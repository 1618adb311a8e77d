#include "runtime/check.h"

#include <algorithm>
#include <utility>

#include "runtime/overlap.h"

namespace tegula {
namespace {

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
