// Permutations and conversions on a CPU. A buffer brings each patch into the order of the target.
#include <memory>

#include "cpu/pages.h"
#include "layout/cpu_convert.h"
#include "layout/cpu_gather.h"
#include "layout/cpu_stream.h"
#include "layout/cpu_tasks.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {
namespace {

/// `buffer` has room for the patch in both formats, and for a cache line a row.
void copy_through(const Copy& copy, Patch to, Patch from, std::byte* buffer, bool streams) {
  constexpr int long_row = 64;
  const bool has_long_rows = to.columns >= long_row;
  if (from.column_stride != copy.from_size || !(has_long_rows || from.is_one_run())) {
    // The padding keeps the rows from competing for a few sets of a cache.
    const Patch staged =
        dense(buffer, from, copy.from_size, has_long_rows && to.columns % long_row == 0 ? cpu::cache_line : 0);
    copy_patch(staged, from, copy.from_size);
    from = staged;
    buffer += staged.rows * staged.row_stride;
  }
  const bool is_direct = to.column_stride == copy.to_size && (has_long_rows || to.is_one_run());
  if (copy.from != copy.to) {
    const Converter convert(copy.from, copy.to);
    const Patch converted = is_direct ? to : dense(buffer, to, copy.to_size);
    for_each_row(converted, from, [&](std::byte* target, const std::byte* source, int64_t count) {
      convert(target, source, count, true, streams && is_direct);
    });
    if (!is_direct) copy_patch(to, converted, copy.to_size);
  } else if (is_direct) {
    for_each_row(to, from, [&](std::byte* target, const std::byte* source, int64_t count) {
      streams ? stream_bytes(target, source, count * copy.to_size)
              : static_cast<void>(std::memcpy(target, source, count * copy.to_size));
    });
  } else {
    copy_patch(to, from, copy.to_size);
  }
}

struct alignas(cpu::cache_line) CacheLine {
  std::byte bytes[cpu::cache_line];
};

/// Calls `visit(to, from, left, buffer)` from several threads, with patches that cover a copy.
template <class Visit>
void for_each_patch(const Copy& copy, const Copy::Axis& rows, Shape patch, int64_t buffer_bytes, Visit visit) {
  const Copy::Axis& columns = copy.axis[0];
  const Shape grid{ceil_div(rows.size, patch.rows), ceil_div(columns.size, patch.columns)};
  const int64_t matrices = copy.elements() / (rows.size * columns.size);
  const bool rows_first = source_stride(rows) < source_stride(columns);  // Patches follow each other along the source.

  const auto visit_at = [&](int64_t index, std::byte* buffer) {
    const int64_t earlier = take_index(index, rows_first ? grid.rows : grid.columns);
    const int64_t later = take_index(index, rows_first ? grid.columns : grid.rows);
    const int64_t top = (rows_first ? earlier : later) * patch.rows;
    const int64_t left = (rows_first ? later : earlier) * patch.columns;
    const auto height = static_cast<int>(std::min(patch.rows, rows.size - top));
    const auto breadth = static_cast<int>(std::min(patch.columns, columns.size - left));
    Patch from{copy.source.origin + top * rows.from + left * columns.from, rows.from, columns.from, height, breadth};
    Patch to{copy.target + top * rows.to + left * columns.to, rows.to, columns.to, height, breadth};
    for (const Copy::Axis& axis : copy.axes().subspan(1)) {
      if (&axis == &rows) continue;
      const int64_t position = take_index(index, axis.size);
      from.corner += position * axis.from;
      to.corner += position * axis.to;
    }
    visit(to, from, left, buffer);
  };
  for_each_run(matrices * grid.rows * grid.columns, patch.rows * patch.columns, [&](int64_t first, int64_t end) {
    const auto buffer = std::make_unique_for_overwrite<CacheLine[]>(ceil_div(buffer_bytes, sizeof(CacheLine)));
    for (int64_t index = first; index < end; ++index) visit_at(index, buffer[0].bytes);
  });
}

/// The nanoseconds that an element takes in patches, beyond those in a large and even one.
double overhead_of_patches(const Copy& copy, const Copy::Axis& rows, bool transposed) {
  constexpr double patch_cost = 80;
  constexpr double row_cost = 2.5;
  constexpr double scalar_cost = 0.45;
  const Copy::Axis& columns = copy.axis[0];
  const auto width = static_cast<double>(columns.size);
  const auto height = static_cast<double>(rows.size);
  const bool target_is_one_run = rows.to == columns.size * columns.to;
  double cost = patch_cost / (width * height) + (transposed && target_is_one_run ? 0 : row_cost / width);
  if (!transposed) return cost;

  // Squares leave their edges to single elements, unless the lines are thin and lie end to end.
  const int64_t side = 16 / copy.from_size;
  const auto is_thin = [&](int64_t length, int64_t other) { return length < side && other >= 8 * side; };
  if (is_thin(columns.size, rows.size) && target_is_one_run) return cost;
  if (is_thin(rows.size, columns.size) && columns.from == rows.size * rows.from) return cost;
  const int64_t in_squares = rows.size / side * side * (columns.size / side * side);
  return cost + scalar_cost * (1 - static_cast<double>(in_squares) / (width * height));
}

void run_copy(const Copy& copy, const Resources& /*resources*/) {
  const Copy::Axis& slowest = copy.axes().back();
  if (slowest.size * slowest.to == copy.elements() * copy.to_size) {
    cpu::expect_writes(copy.target, slowest.size * slowest.to);
  }
  const bool streams = is_streamed(copy);

  // Columns run along the target. Rows run along the source too, unless that would cut the target's cache lines.
  const Copy::Axis& columns = copy.axis[0];
  const Copy::Axis& closest =
      copy.rank == 1 ? copy.axis[1] : *std::ranges::min_element(copy.axes().subspan(1), {}, source_stride);
  const bool transposed = copy.rank > 1 && source_stride(closest) < source_stride(columns);
  const Copy::Axis& rows = transposed || (streams && starts_rows_on_lines(copy)) ? closest : copy.axis[1];

  constexpr double piece_cost = 0.3;  // Nanoseconds.
  const auto piece_elements = static_cast<double>(Gather::piece_elements(copy));
  if (piece_cost / piece_elements < overhead_of_patches(copy, rows, transposed) && Gather::suits(copy)) {
    Gather(copy).run();
    return;
  }
  if (streams && transposed && rows.from == copy.from_size && columns.to == copy.to_size) {
    const StreamedTransposition plan(copy, {rows.size, columns.size});
    for_each_patch(copy, rows, plan.region(), plan.buffer_bytes(),
                   [&](Patch to, Patch from, int64_t left, std::byte* buffer) {
                     plan.copy(to, from, left == 0, left + to.columns == columns.size, buffer);
                   });
    return;
  }
  const Shape patch = patch_shape({rows.size, columns.size}, transposed, patch_bytes / copy.from_size);
  const int64_t buffer_bytes = patch.rows * (patch.columns * (copy.from_size + copy.to_size) + cpu::cache_line);
  for_each_patch(copy, rows, patch, buffer_bytes, [&](Patch to, Patch from, int64_t /*left*/, std::byte* buffer) {
    copy_through(copy, to, from, buffer, streams);
  });
}

}  // namespace
}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL

namespace tegula::cpu {

template <>
const Kernel<layout::Copy>* kernel<layout::Copy, level>() {
  return &layout::entry<layout::Copy, layout::run_copy>;
}

}  // namespace tegula::cpu
