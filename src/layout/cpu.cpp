// The layout operations on a CPU: threads take runs of patches, and convert each through a buffer of floats.
#include <atomic>
#include <cstdlib>

#include "layout/cpu_patch.h"
#include "runtime/threads.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {
namespace {

struct Shape {
  int64_t rows;
  int64_t columns;
};

/// A patch that is long in both directions if it is transposed, and else as wide as it can be.
Shape patch_shape(Shape matrix, bool transposed) {
  const int64_t widest = transposed ? std::max<int64_t>(64, patch_elements / matrix.rows / 2 * 2) : patch_elements;
  const int64_t columns = std::min(matrix.columns, widest);
  return {std::min(matrix.rows, patch_elements / columns), columns};
}

/// Calls `visit(index, buffer)` for each of `count` parts of about `elements` each.
template <class Visit>
void for_each_part(int64_t count, int64_t elements, Visit visit) {
  const int64_t run = ceil_div(8 * patch_elements, elements);
  parallel_for(ceil_div(count, run), 0.3 * static_cast<double>(count * elements), [&](int64_t task, int /*thread*/) {
    Buffer buffer;
    for (int64_t index = task * run; index < std::min(count, (task + 1) * run); ++index) visit(index, buffer);
  });
}

/// Takes the fastest of the indices that `rest` still holds.
int64_t take_index(int64_t& rest, int64_t size) { return std::exchange(rest, rest / size) % size; }

void run_copy(const Copy& copy, const Resources& /*resources*/) {
  // Columns run along the target. Rows run along the source, or else they are the target's next axis.
  const auto closest =
      std::ranges::min_element(copy.axes(), {}, [](const Copy::Axis& axis) { return std::abs(axis.from); });
  const bool transposed = closest != copy.axes().begin();
  const Copy::Axis& columns = copy.axis[0];
  const Copy::Axis& rows = transposed ? *closest : copy.axis[1];
  const Shape patch = patch_shape({rows.size, columns.size}, transposed);
  const Shape grid{ceil_div(rows.size, patch.rows), ceil_div(columns.size, patch.columns)};
  const int64_t matrices = copy.elements() / (rows.size * columns.size);

  for_each_part(matrices * grid.rows * grid.columns, patch.rows * patch.columns, [&](int64_t index, Buffer& buffer) {
    const int64_t left = take_index(index, grid.columns) * patch.columns;
    const int64_t top = take_index(index, grid.rows) * patch.rows;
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
    if (copy.from == copy.to) {
      buffer.copy(to, from, copy.from_size);
    } else {
      buffer.read(from, copy.from);
      buffer.write(to, copy.to);
    }
  });
}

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
  Regions(const Scaled& problem, bool whole_blocks)
      : p_(problem), patch_(patch_shape({p_.rows.size, p_.columns.size}, p_.is_transposed())), region_(patch_) {
    const auto fit = [](int64_t length, int64_t block) { return std::max(block, length / block * block); };
    if (whole_blocks) region_ = {fit(patch_.rows, p_.rows.block), fit(patch_.columns, p_.columns.block)};
  }

  /// Calls `visit(region, buffer)` from several threads.
  template <class Visit>
  void for_each_region(Visit visit) const {
    const Shape grid{ceil_div(p_.rows.size, region_.rows), ceil_div(p_.columns.size, region_.columns)};
    int64_t count = grid.rows * grid.columns;
    for (const Scaled::Axis& axis : p_.batch()) count *= axis.size;
    for_each_part(count, region_.rows * region_.columns, [&](int64_t index, Buffer& buffer) {
      Area area{};
      area.left = take_index(index, grid.columns) * region_.columns;
      area.top = take_index(index, grid.rows) * region_.rows;
      area.shape = {std::min(region_.rows, p_.rows.size - area.top),
                    std::min(region_.columns, p_.columns.size - area.left)};
      for (const Scaled::Axis& axis : p_.batch()) {
        const int64_t position = take_index(index, axis.size);
        area.values += position * axis.values;
        area.codes += position * axis.codes;
        area.scales += position * axis.scales;
      }
      visit(area, buffer);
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

/// A pass of its own, since all threads share this scale.
void choose_only_scale(const Scaled& problem) {
  const Regions regions(problem, false);
  std::atomic<int32_t> largest = 0;
  regions.for_each_region([&](const Area& patch, Buffer& buffer) {
    buffer.read(regions.values(patch), problem.value_format);
    const int32_t own = largest_of(std::span(buffer.values(), patch.shape.rows * patch.shape.columns), 0);
    int32_t known = largest;
    while (known < own && !largest.compare_exchange_weak(known, own)) {
    }
  });
  problem.scales.choose(0, largest);
}

void run_quantize(const Quantize& problem, const Resources& /*resources*/) {
  const bool chooses_by_region = !problem.given_scales && problem.scale_count() > 1;
  if (!problem.given_scales && !chooses_by_region) choose_only_scale(problem);
  const Regions regions(problem, chooses_by_region);
  regions.for_each_region([&](const Area& region, Buffer& buffer) {
    if (chooses_by_region) choose_scales(problem, regions, region, buffer);
    regions.for_each_patch(region, [&](const Area& patch) {
      buffer.read(regions.values(patch), problem.value_format);
      regions.for_each_stretch(patch, buffer, [&](std::span<float> values, int64_t row, int64_t column) {
        const Unscale unscale(problem.scales.read(regions.scale(patch, row, column)));
        for (float& value : values) value = unscale(value);
      });
      buffer.write(regions.codes(patch), problem.code_format);
    });
  });
}

void run_dequantize(const Dequantize& problem, const Resources& /*resources*/) {
  const Regions regions(problem, false);
  regions.for_each_region([&](const Area& patch, Buffer& buffer) {
    buffer.read(regions.codes(patch), problem.code_format);
    regions.for_each_stretch(patch, buffer, [&](std::span<float> values, int64_t row, int64_t column) {
      const float scale = problem.scales.read(regions.scale(patch, row, column));
      for (float& value : values) value *= scale;
    });
    buffer.write(regions.values(patch), problem.value_format);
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
