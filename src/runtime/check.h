// Argument checks. Every message names the operation, the argument, what was expected and what was found.
#pragma once

#include <initializer_list>
#include <span>
#include <sstream>
#include <string_view>

#include "tegula/error.h"
#include "tegula/tensor.h"

namespace tegula {

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(std::string_view operation, const Parts&... parts) {
  std::ostringstream message;
  message << operation << ": ";
  (message << ... << parts);
  throw InvalidArgument(message.str());
}

/// Prints as "[1, 2, 3]".
struct List {
  std::span<const int64_t> values;
};
std::ostream& operator<<(std::ostream& out, List list);

inline List shape_of(const Tensor& tensor) { return {std::span(tensor.shape).first(tensor.rank)}; }
inline List strides_of(const Tensor& tensor) { return {std::span(tensor.strides).first(tensor.rank)}; }

/// One axis of an expected shape. Without a size, any size passes.
struct Axis {
  const char* name;
  int64_t size = -1;
};

/// Chained checks of one tensor argument.
class Argument {
 public:
  Argument(std::string_view operation, std::string_view name, const Tensor& tensor)
      : operation_(operation), name_(name), tensor_(tensor) {}

  Argument& dtype(std::initializer_list<DType> allowed);
  Argument& shape(std::initializer_list<Axis> axes);
  Argument& contiguous();
  Argument& contiguous_last_axis();

  /// For outputs: no two elements may have one address, as those of a broadcast view do.
  Argument& writable();

  /// For outputs: the two tensors must not `overlap`.
  Argument& apart_from(std::string_view other_name, const Tensor& other);

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    tegula::refuse(operation_, name_, " ", parts...);
  }

 private:
  std::string_view operation_;
  std::string_view name_;
  const Tensor& tensor_;
};

/// Kernels count in 32 bits; only offsets have 64.
constexpr int64_t most_counted = int64_t{1} << 30;

/// A size that is refused if it passes `most`.
inline int counted(const Argument& argument, std::string_view what, int64_t size, int64_t most = most_counted) {
  if (size > most) argument.refuse("must have at most ", most, " ", what, ", found ", size);
  return static_cast<int>(size);
}

/// Starts the checks of each argument of one call. All must be on the device of the leading argument.
class Checker {
 public:
  Checker(std::string_view operation, std::string_view leader_name, const Tensor& leader)
      : operation_(operation), leader_name_(leader_name), device_(leader.device) {}

  Argument operator()(std::string_view name, const Tensor& tensor) const;

 private:
  std::string_view operation_;
  std::string_view leader_name_;
  Device device_;
};

}  // namespace tegula
