// Whether tensors share memory.
#pragma once

#include <cstdint>

#include "tegula/tensor.h"

namespace tegula {

/// The half-open range of bytes that holds every element of a tensor.
struct AddressRange {
  intptr_t begin;
  intptr_t end;

  [[nodiscard]] bool meets(const AddressRange& other) const { return begin < other.end && other.begin < end; }
};
AddressRange address_range(const Tensor& tensor);

/// Whether two tensors may share a byte. Different slices of one packed tensor do not.
bool overlap(const Tensor& a, const Tensor& b);

/// True unless each axis steps over everything that the axes with smaller strides span.
bool may_overlap_itself(const Tensor& tensor);

}  // namespace tegula
