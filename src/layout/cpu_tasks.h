// How a CPU's threads share a layout operation: each takes runs of patches.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/prefetch.h"
#include "layout/cpu_patch.h"
#include "runtime/threads.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

/// A patch of at most `elements`. It is as wide as it can be, unless it is transposed and must be long both ways.
inline Shape patch_shape(Shape matrix, bool transposed, int64_t elements) {
  const int64_t widest = transposed ? std::max<int64_t>(64, elements / matrix.rows / 64 * 64) : elements;
  const int64_t columns = std::min(matrix.columns, widest);
  const int64_t rows = elements / columns;
  return {std::min(matrix.rows, rows > 64 ? rows / 64 * 64 : rows), columns};
}

/// Calls `visit(first, end)` for runs of `count` parts, of about `elements` each.
template <class Visit>
void for_each_run(int64_t count, int64_t elements, Visit visit) {
  const int64_t run =
      std::clamp<int64_t>(count / (8 * thread_count()), ceil_div(1 << 14, elements), ceil_div(1 << 21, elements));
  parallel_for(ceil_div(count, run), 0.1 * static_cast<double>(count * elements), [&](int64_t task, int /*thread*/) {
    visit(task * run, std::min(count, (task + 1) * run));
    cpu::finish_streams();
  });
}

/// Calls `visit(target, source, elements)` for the rows of two patches whose rows are dense, or for all at once.
template <class Visit>
void for_each_row(Patch to, Patch from, Visit visit) {
  if (to.is_one_run() && from.is_one_run()) return visit(to.corner, from.corner, int64_t{to.rows} * to.columns);
  // The processor's own prefetching needs longer rows than these.
  const int64_t row_bytes = from.columns * from.column_stride;
  const int64_t prefetched = row_bytes <= 512 ? row_bytes : 0;
  for (int row = 0; row < to.rows; ++row) {
    for (int64_t offset = 0; offset < prefetched; offset += cpu::cache_line) {
      cpu::prefetch(address_of(from.corner) + (row + 8) * from.row_stride + offset);
    }
    visit(to.at(row, 0), from.at(row, 0), to.columns);
  }
}

/// Outputs that would not stay in the last cache anyway are written past it.
inline bool is_streamed(int64_t bytes_touched) { return bytes_touched > (24 << 20); }

/// Takes the fastest of the indices that `rest` still holds.
inline int64_t take_index(int64_t& rest, int64_t size) { return std::exchange(rest, rest / size) % size; }

template <class Problem, void (*Run)(const Problem&, const Resources&)>
constexpr Kernel<Problem> entry{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = Run};

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
