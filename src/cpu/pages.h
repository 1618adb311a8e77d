// Memory that a kernel is about to fill.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "tegula/math/integer.h"

#include "runtime/view.h"

namespace tegula::cpu {

/// Allocators map a block this large afresh for every call, and faulting it in 4 KiB at a time can take longer than
/// the kernel. So this asks for huge pages, where the system has them. It is only a hint.
inline void expect_writes([[maybe_unused]] void* begin, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr size_t huge_page = 2 << 20;
  if (bytes < 16 * huge_page) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(begin) % huge_page;
  madvise(static_cast<std::byte*>(begin) + skipped, (bytes - skipped) / huge_page * huge_page, MADV_HUGEPAGE);
#endif
}

/// The same for an output, if it is there and has no gaps.
template <int Rank>
void expect_writes(const View<Rank>& view, const std::array<int, size_t{Rank}>& shape) {
  int64_t elements = 1;
  int64_t last = 0;
  for (int axis = 0; axis < Rank; ++axis) {
    if (view.strides[axis] < 0) return;
    elements *= shape[axis];
    last += view.strides[axis] * (shape[axis] - 1);
  }
  if (view && last + 1 == elements) expect_writes(view.data, elements * size_of(view.dtype));
}

}  // namespace tegula::cpu
