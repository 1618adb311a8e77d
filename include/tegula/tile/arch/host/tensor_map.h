// The host's twin of cuda/tensor_map.h. It refuses what the driver's encoder refuses.
#pragma once

#include "tegula/tile/arch/host/machine/fault.h"

namespace tegula::tile::arch {

struct alignas(128) TensorMap {
  TensorMapSpec spec;
};

[[gnu::noinline]] inline TensorMap make_tensor_map(const TensorMapSpec& spec) {
  const auto require = [](bool legal, const char* rule, int64_t found) {
    if (!legal) throw DeviceError(host::join({"illegal TMA descriptor: ", rule, ", found ", found}));
  };
  require(spec.rank >= 1 && spec.rank <= TensorMapSpec::max_rank, "the rank must be 1 to 5", spec.rank);
  require(spec.element_bytes == 1 || spec.element_bytes == 2 || spec.element_bytes == 4,
          "an element must have 1, 2 or 4 bytes", spec.element_bytes);
  const auto address = reinterpret_cast<intptr_t>(spec.data);
  require(address % 16 == 0, "the address must leave no remainder by 16", address % 16);
  for (int axis = 0; axis < spec.rank; ++axis) {
    require(spec.sizes[axis] >= 1 && spec.sizes[axis] <= 1LL << 32, "a size must be 1 to 2^32", spec.sizes[axis]);
    require(spec.box[axis] >= 1 && spec.box[axis] <= 256, "a box's side must be 1 to 256", spec.box[axis]);
    const int64_t stride = spec.stride_bytes[axis];
    require(axis == 0 || (stride >= 0 && stride % 16 == 0 && stride < 1LL << 40),
            "a stride must be a multiple of 16 bytes below 2^40", stride);
  }
  const int row_bytes = spec.box[0] * spec.element_bytes;
  require(row_bytes % 16 == 0, "a box's row must be a multiple of 16 bytes", row_bytes);
  require(spec.swizzle_bytes == 16 || row_bytes == spec.swizzle_bytes, "a box's row must span its swizzle", row_bytes);
  return {spec};
}

}  // namespace tegula::tile::arch
