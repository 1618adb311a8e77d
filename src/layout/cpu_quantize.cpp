// Quantization and its inverse on a CPU.
#include <atomic>

#include "cpu/pages.h"
#include "layout/cpu_regions.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {
namespace {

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
    ScaleTable<cpu::Rescale> table(problem.scales, regions.scales(region));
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

}  // namespace
}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL

namespace tegula::cpu {

template <>
const Kernel<layout::Quantize>* kernel<layout::Quantize, level>() {
  return &layout::entry<layout::Quantize, layout::run_quantize>;
}

template <>
const Kernel<layout::Dequantize>* kernel<layout::Dequantize, level>() {
  return &layout::entry<layout::Dequantize, layout::run_dequantize>;
}

}  // namespace tegula::cpu
