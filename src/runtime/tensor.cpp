#include "tegula/tensor.h"

#include <algorithm>
#include <ostream>

#include "runtime/check.h"

namespace tegula {
namespace {

struct DTypeFacts {
  std::string_view name;
  int size;
};

// In the order of DType.
constexpr std::array<DTypeFacts, 15> dtype_facts = {{
    {"float64", 8},
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"int64", 8},
    {"int32", 4},
    {"int16", 2},
    {"int8", 1},
    {"uint8", 1},
    {"bool", 1},
}};

}  // namespace

int size_of(DType dtype) { return dtype_facts.at(static_cast<size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return dtype_facts.at(static_cast<size_t>(dtype)).name; }

Tensor::Tensor(void* data, DType dtype, Device device, std::span<const int64_t> shape, std::span<const int64_t> strides)
    : data(data), dtype(dtype), device(device), rank(static_cast<int>(shape.size())) {
  if (rank > max_rank) refuse("Tensor", "shape must have at most ", max_rank, " axes, found ", rank);
  if (!strides.empty() && strides.size() != shape.size()) {
    refuse("Tensor", "strides must have one entry for each of the ", rank, " axes, found ", strides.size());
  }
  int64_t dense = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] < 0) refuse("Tensor", "shape must not be negative, found ", List{shape});
    this->shape[axis] = shape[axis];
    this->strides[axis] = strides.empty() ? dense : strides[axis];
    dense *= std::max<int64_t>(shape[axis], 1);
  }
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool Tensor::is_contiguous() const {
  if (elements() == 0) return true;
  int64_t dense = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != dense) return false;
    dense *= shape[axis];
  }
  return true;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.kind == DeviceKind::cpu ? out << "cpu" : out << "cuda:" << device.index;
}

}  // namespace tegula
