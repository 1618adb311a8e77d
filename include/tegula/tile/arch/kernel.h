// What every target asks of a kernel. It is a trivially copyable object: its members are its parameters, `operator()`
// is its body, and `threads` is its block size. An optional `blocks_per_multiprocessor` caps its registers; an
// optional `register_cap` names the cap itself.
#pragma once

#include <limits>
#include <string>
#include <type_traits>

#include "tegula/error.h"
#include "tegula/tile/arch/types.h"

namespace tegula::tile::arch {

template <class Kernel>
consteval int resident_blocks() {
  if constexpr (requires { Kernel::blocks_per_multiprocessor; }) {
    return Kernel::blocks_per_multiprocessor;
  } else {
    return 1;
  }
}

/// 0 if the kernel names none.
template <class Kernel>
consteval int named_registers() {
  if constexpr (requires { Kernel::register_cap; }) {
    return Kernel::register_cap;
  } else {
    return 0;
  }
}

/// Checks a launch, and says whether it has anything to run.
template <class Kernel>
bool has_blocks(const Launch& shape) {
  static_assert(std::is_trivially_copy_constructible_v<Kernel>, "a kernel must be trivially copyable");
  static_assert(Kernel::threads > 0 && Kernel::threads <= 1024, "a block has 1 to 1024 threads");
  if (shape.blocks < 0 || shape.blocks > std::numeric_limits<int32_t>::max()) {
    throw InvalidArgument("launch: blocks must be from 0 to 2^31 - 1, found " + std::to_string(shape.blocks));
  }
  return shape.blocks > 0;
}

}  // namespace tegula::tile::arch
