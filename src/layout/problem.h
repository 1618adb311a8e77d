// What the layout kernels receive. Strides count bytes, and no tensor is empty.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "tegula/math/integer.h"
#include "tegula/math/scaling.h"

#include "layout/format.h"
#include "runtime/operation.h"

namespace tegula::layout {

/// The bytes that a tensor spans, and its element of index 0.
struct Memory {
  std::byte* origin;
  const std::byte* begin;
  const std::byte* end;
};

inline int64_t address_of(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

/// A permutation is a copy between two views of one shape.
struct Copy {
  struct Axis {
    int64_t size;
    int64_t from;
    int64_t to;
  };

  Memory source;
  std::byte* target;
  int from_size;  ///< Bytes in an element: 1, 2 or 4.
  int to_size;
  Format from;  ///< If the two are equal they mean nothing, and bits are copied.
  Format to;

  /// At least one axis, by their strides in the target, which are positive. No axis continues the one before it in
  /// both tensors. Those past the rank have size 1.
  int rank;
  Axis axis[Tensor::max_rank + 1];

  [[nodiscard]] std::span<const Axis> axes() const { return std::span(axis).first(rank); }

  [[nodiscard]] int64_t elements() const {
    int64_t count = 1;
    for (const Axis& each : axes()) count *= each.size;
    return count;
  }
};

/// The scales of a quantized tensor.
struct Scales {
  std::byte* data;
  Format format;
  float code_max;
  const float* tensor_scale;  ///< Null for 1.

  [[nodiscard]] TEGULA_HOST_DEVICE float outer() const { return tensor_scale != nullptr ? *tensor_scale : 1; }

  /// What the codes of the blocks with these offsets are multiplied by. All loads start before any is needed.
  template <size_t Count>
  [[nodiscard]] TEGULA_HOST_DEVICE std::array<float, Count> read(const std::array<int64_t, Count>& offsets) const {
    const auto read_as = [&](auto type) {
      decltype(type) scales[Count];
      TEGULA_UNROLL
      for (size_t i = 0; i < Count; ++i) scales[i] = *reinterpret_cast<const decltype(type)*>(data + offsets[i]);
      const float factor = outer();
      std::array<float, Count> factors;
      TEGULA_UNROLL
      for (size_t i = 0; i < Count; ++i) factors[i] = to_float(scales[i]) * factor;
      return factors;
    };
    return format == Format::f32 ? read_as(float{}) : format == Format::e8m0 ? read_as(e8m0{}) : read_as(e4m3{});
  }

  [[nodiscard]] TEGULA_HOST_DEVICE float read(int64_t offset) const { return read(std::array{offset})[0]; }

  /// Chooses a block's scale from its largest magnitude, stores it if `write`, and returns what `read` would.
  TEGULA_HOST_DEVICE float choose(int64_t offset, int32_t largest, bool write = true) const {
    const float factor = outer();
    const float wanted = wanted_scale(largest, code_max, factor);
    const auto keep = [&](auto scale) {
      if (write) *reinterpret_cast<decltype(scale)*>(data + offset) = scale;
      return to_float(scale) * factor;
    };
    if (format == Format::f32) return keep(wanted);
    return format == Format::e8m0 ? keep(round_scale<e8m0>(wanted)) : keep(round_scale<e4m3>(wanted));
  }
};

/// Matrices of values, and the same as codes and scales. Transposing is only a matter of the values' strides.
struct Scaled {
  struct Axis {
    int64_t size;
    int64_t block;  ///< Indices that share a scale: at most `size`.
    int64_t values;
    int64_t codes;   ///< Unused for the columns, whose codes are dense.
    int64_t scales;  ///< From one block to the next; 0 if there is only one.

    [[nodiscard]] int64_t blocks() const { return ceil_div(size, block); }
    [[nodiscard]] bool is_one_block() const { return block == size; }
    [[nodiscard]] bool is_even() const { return size % block == 0; }
  };

  Memory values;
  Memory codes;
  Scales scales;
  Format value_format;
  Format code_format;
  Axis columns;
  Axis rows;

  /// The matrices, fastest axis first. Each of these axes has blocks of 1, unless the tensor has one scale.
  int batch_rank;
  Axis batch_axis[Tensor::max_rank];

  [[nodiscard]] std::span<const Axis> batch() const { return std::span(batch_axis).first(batch_rank); }
  [[nodiscard]] int value_size() const { return width(value_format) / 8; }

  /// Whether the values are contiguous down the rows rather than along them.
  [[nodiscard]] bool is_transposed() const {
    return rows.size > 1 && rows.values == value_size() && columns.values != value_size();
  }

  [[nodiscard]] int64_t scale_count() const {
    int64_t count = columns.blocks() * rows.blocks();
    for (const Axis& axis : batch()) count *= axis.blocks();
    return count;
  }

  [[nodiscard]] bool matrices_share_scale() const { return batch_rank > 0 && batch_axis[0].block > 1; }
};

struct Quantize : Scaled {
  bool given_scales;
};

struct Dequantize : Scaled {};

extern const Kernel<Copy> copy_rows;
extern const Kernel<Copy> copy_transposed;
extern const Kernel<Copy> copy_boxes;
extern const Kernel<Quantize> quantize_groups;
extern const Kernel<Quantize> quantize_staged;
extern const Kernel<Quantize> quantize_transposed;
extern const Kernel<Quantize> quantize_rows;
extern const Kernel<Dequantize> dequantize_groups;
extern const Kernel<Dequantize> dequantize_transposed;
extern const Kernel<Dequantize> dequantize_rows;

}  // namespace tegula::layout
