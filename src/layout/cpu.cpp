// The layout operations on a CPU: threads take runs of patches, and bring each into the order of the target in a
// buffer.
#include <atomic>
#include <cstdlib>
#include <memory>

#include "cpu/pages.h"
#include "layout/cpu_convert.h"
#include "layout/cpu_patch.h"
#include "layout/cpu_scale.h"
#include "layout/cpu_stream.h"
#include "runtime/threads.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {
namespace {

/// A patch of at most `elements`. It is as wide as it can be, unless it is transposed and must be long both ways.
Shape patch_shape(Shape matrix, bool transposed, int64_t elements) {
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
bool is_streamed(int64_t bytes_touched) { return bytes_touched > (24 << 20); }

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

/// Takes the fastest of the indices that `rest` still holds.
int64_t take_index(int64_t& rest, int64_t size) { return std::exchange(rest, rest / size) % size; }

/// Calls `visit(to, from, left, buffer)` from several threads, with patches that cover a copy.
template <class Visit>
void for_each_patch(const Copy& copy, const Copy::Axis& rows, Shape patch, int64_t buffer_bytes, Visit visit) {
  const Copy::Axis& columns = copy.axis[0];
  const Shape grid{ceil_div(rows.size, patch.rows), ceil_div(columns.size, patch.columns)};
  const int64_t matrices = copy.elements() / (rows.size * columns.size);
  const bool rows_first = std::abs(rows.from) < std::abs(columns.from);  // Patches follow each other along the source.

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

void run_copy(const Copy& copy, const Resources& /*resources*/) {
  const Copy::Axis& slowest = copy.axes().back();
  if (slowest.size * slowest.to == copy.elements() * copy.to_size) {
    cpu::expect_writes(copy.target, slowest.size * slowest.to);
  }
  const bool streams = is_streamed(copy.elements() * (copy.from_size + copy.to_size));

  // Columns run along the target. Rows run along the source too, unless that would cut the target's cache lines.
  const auto source_stride = [](const Copy::Axis& axis) { return std::abs(axis.from); };
  const Copy::Axis& columns = copy.axis[0];
  const Copy::Axis& closest =
      copy.rank == 1 ? copy.axis[1] : *std::ranges::min_element(copy.axes().subspan(1), {}, source_stride);
  const bool transposed = copy.rank > 1 && source_stride(closest) < source_stride(columns);
  const Copy::Axis& rows = transposed || (streams && starts_rows_on_lines(copy)) ? closest : copy.axis[1];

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

constexpr int patch_elements = patch_bytes / sizeof(float);

/// One patch of a quantized tensor on its way, dense and row-major. The patch of a 4-bit format is one of bytes, so it
/// is half as wide.
class Buffer {
 public:
  void read(Patch from, Format format) {
    from = with_runs(from, ceil_div(width(format), 8));
    const Converter decode(format, Format::f32);
    for_each_row(floats(from, format), from, [&](std::byte* values, const std::byte* source, int64_t count) {
      decode(values, source, count * values_in(format), true, false);
    });
  }

  void write(Patch to, Format format, bool streams) {
    const Converter encode(Format::f32, format);
    write_runs(to, ceil_div(width(format), 8), [&](Patch runs, bool is_direct) {
      for_each_row(runs, floats(to, format), [&](std::byte* target, const std::byte* values, int64_t count) {
        encode(target, values, count * values_in(format), false, streams && is_direct);
      });
    });
  }

  /// The patch itself if its rows are dense and long, or else a dense copy.
  Patch with_runs(Patch from, int size) {
    if (has_runs(from, size)) return from;
    copy_patch(dense(bits_, from, size), from, size);
    return dense(bits_, from, size);
  }

  /// The same for a target, which `write(runs, is_direct)` fills.
  template <class Write>
  void write_runs(Patch to, int size, Write write) {
    const bool is_direct = has_runs(to, size);
    write(is_direct ? to : dense(bits_, to, size), is_direct);
    if (!is_direct) copy_patch(to, dense(bits_, to, size), size);
  }

  float* values() { return values_; }

 private:
  static int values_in(Format format) { return width(format) == 4 ? 2 : 1; }
  static bool has_runs(Patch patch, int size) {
    return patch.column_stride == size && (patch.columns >= 64 || patch.is_one_run());
  }

  Patch floats(Patch like, Format format) {
    return dense(reinterpret_cast<std::byte*>(values_), like, sizeof(float) * values_in(format));
  }

  alignas(64) float values_[patch_elements];
  alignas(64) std::byte bits_[patch_bytes];
};

/// Walks a quantized tensor in regions, and each region in patches.
class Regions {
 public:
  /// A rectangle of one matrix, and the offsets of that matrix.
  struct Area {
    int64_t values;
    int64_t codes;
    int64_t scales;
    int64_t top;
    int64_t left;
    Shape shape;
  };

  /// Regions are single patches, unless they must hold `whole_blocks`.
  Regions(const Scaled& problem, bool whole_blocks) : p_(problem) {
    // A region is read twice, so one of tall blocks is narrow enough for the second cache.
    const int64_t widest = whole_blocks ? std::max<int64_t>(256, (1 << 16) / p_.rows.block / 64 * 64) : INT64_MAX;
    const int elements = has_vector_blocks(p_) && p_.value_size() == 2 ? 2 * patch_elements : patch_elements;
    region_ = patch_ = patch_shape({p_.rows.size, std::min(p_.columns.size, widest)}, p_.is_transposed(), elements);
    const auto fit = [](int64_t length, int64_t block) { return std::max(block, length / block * block); };
    if (whole_blocks) region_ = {fit(patch_.rows, p_.rows.block), fit(patch_.columns, p_.columns.block)};
  }

  [[nodiscard]] bool streams() const {
    return is_streamed(p_.values.end - p_.values.begin + (p_.codes.end - p_.codes.begin));
  }

  /// Calls `visit(region, buffer)` from several threads. Each goes along the rows, or else `down` the columns.
  template <class Visit>
  void for_each_region(Visit visit, bool down = false) const {
    const Shape grid{ceil_div(p_.rows.size, region_.rows), ceil_div(p_.columns.size, region_.columns)};
    int64_t count = grid.rows * grid.columns;
    for (const Scaled::Axis& axis : p_.batch()) count *= axis.size;
    const auto area_at = [&](int64_t index) {
      Area area{};
      if (down) area.top = take_index(index, grid.rows) * region_.rows;
      area.left = take_index(index, grid.columns) * region_.columns;
      if (!down) area.top = take_index(index, grid.rows) * region_.rows;
      area.shape = {std::min(region_.rows, p_.rows.size - area.top),
                    std::min(region_.columns, p_.columns.size - area.left)};
      for (const Scaled::Axis& axis : p_.batch()) {
        const int64_t position = take_index(index, axis.size);
        area.values += position * axis.values;
        area.codes += position * axis.codes;
        area.scales += position * axis.scales;
      }
      return area;
    };
    for_each_run(count, region_.rows * region_.columns, [&](int64_t first, int64_t end) {
      Buffer buffer;
      for (int64_t index = first; index < end; ++index) visit(area_at(index), buffer);
    });
  }

  template <class Visit>
  void for_each_patch(const Area& region, Visit visit) const {
    for (int64_t row = 0; row < region.shape.rows; row += patch_.rows) {
      for (int64_t column = 0; column < region.shape.columns; column += patch_.columns) {
        const Shape shape{std::min(patch_.rows, region.shape.rows - row),
                          std::min(patch_.columns, region.shape.columns - column)};
        visit(Area{region.values, region.codes, region.scales, region.top + row, region.left + column, shape});
      }
    }
  }

  /// Calls `visit(values, block_row, block_column)` for each stretch of a buffered patch's rows that has one scale.
  template <class Visit>
  void for_each_stretch(const Area& patch, Buffer& buffer, Visit visit) const {
    const int64_t first_block = patch.left / p_.columns.block;
    for (int64_t row = 0; row < patch.shape.rows; ++row) {
      const int64_t block_row = (patch.top + row) / p_.rows.block;
      for (int64_t column = 0, block = first_block; column < patch.shape.columns; ++block) {
        const int64_t end = std::min(patch.shape.columns, (block + 1) * p_.columns.block - patch.left);
        visit(std::span(buffer.values() + row * patch.shape.columns + column, end - column), block_row, block);
        column = end;
      }
    }
  }

  [[nodiscard]] int64_t scale(const Area& area, int64_t block_row, int64_t block_column) const {
    return area.scales + block_row * p_.rows.scales + block_column * p_.columns.scales;
  }

  /// The scales of a region that holds whole blocks, or lies in one.
  [[nodiscard]] Patch scales(const Area& region) const {
    return {p_.scales.data + scale(region, region.top / p_.rows.block, region.left / p_.columns.block), p_.rows.scales,
            p_.columns.scales, static_cast<int>(ceil_div(region.shape.rows, p_.rows.block)),
            static_cast<int>(ceil_div(region.shape.columns, p_.columns.block))};
  }

  [[nodiscard]] Grid grid(const Area& region, const Area& patch) const {
    return {static_cast<int>(std::min(p_.columns.block, patch.shape.columns)),
            static_cast<int>(ceil_div(region.shape.columns, p_.columns.block)), p_.rows.block, patch.top - region.top};
  }

  /// Bytes from a region's values to those of the next, in the order in which they lie.
  [[nodiscard]] int64_t ahead() const {
    const bool moves_down = p_.is_transposed() || region_.columns >= p_.columns.size;
    return moves_down ? region_.rows * p_.rows.values : region_.columns * p_.columns.values;
  }

  [[nodiscard]] Patch values(const Area& patch) const {
    return {p_.values.origin + patch.values + patch.top * p_.rows.values + patch.left * p_.columns.values,
            p_.rows.values, p_.columns.values, static_cast<int>(patch.shape.rows),
            static_cast<int>(patch.shape.columns)};
  }

  [[nodiscard]] Patch codes(const Area& patch) const {
    return {p_.codes.origin + patch.codes + patch.top * p_.rows.codes + code_offset(p_.code_format, patch.left),
            p_.rows.codes, 1, static_cast<int>(patch.shape.rows),
            static_cast<int>(code_offset(p_.code_format, patch.shape.columns))};
  }

 private:
  const Scaled& p_;
  Shape patch_;
  Shape region_;
};

using Area = Regions::Area;

int32_t largest_of(std::span<const float> values, int32_t largest) {
  for (const float value : values) largest = larger_magnitude(largest, value);
  return largest;
}

/// Writes the scales of a region of whole blocks. It has no more of them than a patch has elements.
void choose_scales(const Scaled& problem, const Regions& regions, const Area& region, Buffer& buffer) {
  const Shape first{region.top / problem.rows.block, region.left / problem.columns.block};
  const Shape blocks{ceil_div(region.shape.rows, problem.rows.block),
                     ceil_div(region.shape.columns, problem.columns.block)};
  int32_t largest[patch_elements];
  std::fill_n(largest, blocks.rows * blocks.columns, 0);
  regions.for_each_patch(region, [&](const Area& patch) {
    buffer.read(regions.values(patch), problem.value_format);
    regions.for_each_stretch(patch, buffer, [&](std::span<float> values, int64_t row, int64_t column) {
      int32_t& entry = largest[(row - first.rows) * blocks.columns + column - first.columns];
      entry = largest_of(values, entry);
    });
  });
  for (int64_t row = 0; row < blocks.rows; ++row) {
    for (int64_t column = 0; column < blocks.columns; ++column) {
      problem.scales.choose(regions.scale(region, first.rows + row, first.columns + column),
                            largest[row * blocks.columns + column]);
    }
  }
}

void measure_patch(const Scaled& problem, Patch values, const Grid& grid, int32_t* largest) {
  with_types(problem, [&]<class Value>(Value /*value*/, auto /*code*/) { measure<Value>(values, grid, largest); });
}

/// A pass of its own, since all threads share this scale.
void choose_only_scale(const Scaled& problem) {
  const Regions regions(problem, false);
  std::atomic<int32_t> largest = 0;
  regions.for_each_region([&](const Area& patch, Buffer& buffer) {
    int32_t own = 0;
    if (has_vector_blocks(problem)) {
      measure_patch(problem, buffer.with_runs(regions.values(patch), problem.value_size()), regions.grid(patch, patch),
                    &own);
    } else {
      buffer.read(regions.values(patch), problem.value_format);
      own = largest_of(std::span(buffer.values(), patch.shape.rows * patch.shape.columns), 0);
    }
    int32_t known = largest;
    while (known < own && !largest.compare_exchange_weak(known, own)) {
    }
  });
  problem.scales.choose(0, largest);
}

/// For a tensor without gaps.
void expect_writes(const Scaled& problem, const Memory& memory, Format format) {
  int64_t elements = problem.rows.size * problem.columns.size;
  for (const Scaled::Axis& axis : problem.batch()) elements *= axis.size;
  const int64_t bytes = elements * width(format) / 8;
  if (memory.end - memory.origin == bytes) cpu::expect_writes(memory.origin, bytes);
}

void quantize_vectors(const Quantize& problem, bool chooses) {
  const Regions regions(problem, problem.scale_count() > 1);
  const auto visit = [&](const Area& region, Buffer& buffer) {
    Patch values{};
    const auto fetch = [&](const Area& patch) {
      values = buffer.with_runs(regions.values(patch), problem.value_size());
    };
    ScaleTable<Unscale> table(problem.scales, regions.scales(region));
    if (chooses) {
      int32_t largest[most_blocks];
      std::fill_n(largest, table.size(), 0);
      regions.for_each_patch(region, [&](const Area& patch) {
        fetch(patch);
        measure_patch(problem, values, regions.grid(region, patch), largest);
      });
      table.choose(largest);
    } else {
      table.read();
    }
    regions.for_each_patch(region, [&](const Area& patch) {
      if (!chooses || patch.shape != region.shape) fetch(patch);
      if (problem.is_transposed()) {
        Patch next = regions.values(patch);
        next.corner += regions.ahead();
        Ahead(next).finish();
      }
      with_types(problem, [&]<class Value, class Code>(Value /*value*/, Code /*code*/) {
        convert_blocks<Value, Code>(regions.codes(patch), values, values.columns, regions.grid(region, patch),
                                    table.entries(), problem.is_transposed() ? 0 : regions.ahead(), regions.streams());
      });
    });
  };
  regions.for_each_region(visit, problem.is_transposed());
}

void dequantize_vectors(const Dequantize& problem) {
  const Regions regions(problem, problem.scale_count() > 1);
  regions.for_each_region([&](const Area& region, Buffer& buffer) {
    ScaleTable<Rescale> table(problem.scales, regions.scales(region));
    table.read();
    regions.for_each_patch(region, [&](const Area& patch) {
      buffer.write_runs(regions.values(patch), problem.value_size(), [&](Patch values, bool is_direct) {
        with_types(problem, [&]<class Value, class Code>(Value /*value*/, Code /*code*/) {
          convert_blocks<Code, Value>(values, regions.codes(patch), values.columns, regions.grid(region, patch),
                                      table.entries(), prefetch_bytes, regions.streams() && is_direct);
        });
      });
    });
  });
}

void run_quantize(const Quantize& problem, const Resources& /*resources*/) {
  expect_writes(problem, problem.codes, problem.code_format);
  const bool chooses_by_region = !problem.given_scales && problem.scale_count() > 1;
  if (!problem.given_scales && !chooses_by_region) choose_only_scale(problem);
  if (has_vector_blocks(problem)) {
    quantize_vectors(problem, chooses_by_region);
    return;
  }
  const Regions regions(problem, chooses_by_region);
  regions.for_each_region([&](const Area& region, Buffer& buffer) {
    if (chooses_by_region) choose_scales(problem, regions, region, buffer);
    regions.for_each_patch(region, [&](const Area& patch) {
      const bool is_buffered = chooses_by_region && patch.shape == region.shape;
      if (!is_buffered) buffer.read(regions.values(patch), problem.value_format);
      regions.for_each_stretch(patch, buffer, [&](std::span<float> values, int64_t row, int64_t column) {
        const Unscale unscale(problem.scales.read(regions.scale(patch, row, column)));
        for (float& value : values) value = unscale(value);
      });
      buffer.write(regions.codes(patch), problem.code_format, regions.streams());
    });
  });
}

void run_dequantize(const Dequantize& problem, const Resources& /*resources*/) {
  expect_writes(problem, problem.values, problem.value_format);
  if (has_vector_blocks(problem)) {
    dequantize_vectors(problem);
    return;
  }
  const Regions regions(problem, false);
  regions.for_each_region([&](const Area& patch, Buffer& buffer) {
    buffer.read(regions.codes(patch), problem.code_format);
    regions.for_each_stretch(patch, buffer, [&](std::span<float> values, int64_t row, int64_t column) {
      const float scale = problem.scales.read(regions.scale(patch, row, column));
      for (float& value : values) value *= scale;
    });
    buffer.write(regions.values(patch), problem.value_format, regions.streams());
  });
}

template <class Problem, void (*Run)(const Problem&, const Resources&)>
constexpr Kernel<Problem> entry{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = Run};

}  // namespace
}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL

namespace tegula::cpu {

template <>
const Kernel<layout::Copy>* kernel<layout::Copy, level>() {
  return &layout::entry<layout::Copy, layout::run_copy>;
}

template <>
const Kernel<layout::Quantize>* kernel<layout::Quantize, level>() {
  return &layout::entry<layout::Quantize, layout::run_quantize>;
}

template <>
const Kernel<layout::Dequantize>* kernel<layout::Dequantize, level>() {
  return &layout::entry<layout::Dequantize, layout::run_dequantize>;
}

}  // namespace tegula::cpu
