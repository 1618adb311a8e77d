// Moving, converting and quantizing tensors. Inputs and outputs may have any strides, and must not overlap.
//
// Conversions round to nearest even. Past its range, float16 or bfloat16 becomes infinite, while the 8- and 4-bit
// formats saturate. NaN stays NaN, or becomes 0 in a format that has none. Every kernel gives the same bits.
#pragma once

#include <limits>
#include <optional>

#include "tegula/context.h"
#include "tegula/tensor.h"

namespace tegula {

/// Axis i of `out` gets axis `dims[i]` of `x`; negative axes count from the end. Tensors of one dtype are copied bit
/// for bit. Otherwise both are float32, float16, bfloat16, one of the four signed FP8 types or int8.
void permute(const Tensor& x, std::span<const int64_t> dims, const Tensor& out, const Context& context = {});

inline void permute(const Tensor& x, std::initializer_list<int64_t> dims, const Tensor& out,
                    const Context& context = {}) {
  permute(x, std::span(dims), out, context);
}

/// `permute` that exchanges two axes.
void transpose(const Tensor& x, int64_t dim0, int64_t dim1, const Tensor& out, const Context& context = {});

/// `permute` that keeps the order of the axes: a copy between any two layouts and types.
void convert(const Tensor& x, const Tensor& out, const Context& context = {});

/// The part of each matrix that shares a scale. Blocks at the bottom and right edges may be cut short.
struct ScaleBlock {
  static constexpr int64_t whole = std::numeric_limits<int64_t>::max();

  int64_t rows = 1;
  int64_t columns = 128;
};

/// What the bytes of a uint8 tensor hold: two 4-bit codes each, the first in the low half.
enum class Packing : uint8_t { none, e2m1, int4 };

/// Values of [..., rows, columns], or one row of [columns], as code * (scale * tensor_scale).
struct Quantized {
  /// Shaped like the values, in FP8 or int8; or half as wide, in uint8. Its last axis is contiguous.
  Tensor codes;

  /// [..., ceil(rows / block.rows), ceil(columns / block.columns)] in float32, e8m0 or e4m3.
  Tensor scales;

  /// Left out, the whole tensor has one scale, and `scales` has one element.
  std::optional<ScaleBlock> block = {};

  Packing packing = Packing::none;
  std::optional<Tensor> tensor_scale = {};  ///< One float32. It is always an input.
};

struct QuantizeOptions {
  bool transpose = false;     ///< Quantizes `x` with its last two axes exchanged.
  bool given_scales = false;  ///< Reads `scales`, rather than choosing and writing them.
};

/// `x` is float32, float16 or bfloat16.
size_t quantize_workspace(const Tensor& x, const Quantized& out, QuantizeOptions options = {},
                          std::string_view kernel = {});
void quantize(const Tensor& x, const Quantized& out, QuantizeOptions options = {}, const Context& context = {});

/// `out` is float32, float16 or bfloat16. With `transpose`, its last two axes are exchanged.
void dequantize(const Quantized& x, const Tensor& out, bool transpose = false, const Context& context = {});

}  // namespace tegula
