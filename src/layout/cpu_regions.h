// How a CPU walks a quantized tensor, and where it holds a patch of it.
#pragma once

#include "layout/cpu_convert.h"
#include "layout/cpu_scale.h"
#include "layout/cpu_tasks.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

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

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
