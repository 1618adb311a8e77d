// The checks of quantize and dequantize, and their tables of kernels.
#include "tegula/layout.h"

#include "cpu/level.h"
#include "layout/checks.h"

namespace tegula {
namespace {

using layout::check_aligned;
using layout::check_shape;
using layout::Format;
using layout::format_of;
using layout::memory_of;
using layout::Scaled;
using layout::Sizes;
using layout::stride_bytes;
using layout::with_axes_exchanged;

const Operation<layout::Quantize> quantize_kernels("quantize",
                                                   {
#if TEGULA_WITH_GPU
                                                       &layout::quantize_groups,
                                                       &layout::quantize_staged,
                                                       &layout::quantize_transposed,
                                                       &layout::quantize_rows,
#endif
                                                   },
                                                   cpu::kernels<layout::Quantize>());

const Operation<layout::Dequantize> dequantize_kernels("dequantize",
                                                       {
#if TEGULA_WITH_GPU
                                                           &layout::dequantize_groups,
                                                           &layout::dequantize_transposed,
                                                           &layout::dequantize_rows,
#endif
                                                       },
                                                       cpu::kernels<layout::Dequantize>());

/// Checks what quantize and dequantize share, and describes it to the kernels.
class ScaledChecks {
 public:
  ScaledChecks(std::string_view operation, std::string_view values_name, const Tensor& values, bool transpose,
               const Quantized& quantized)
      : operation_(operation),
        check_(operation, "codes", quantized.codes),
        values_name_(values_name),
        values_(values),
        q_(quantized) {
    const Argument argument = check_aligned(check_, values_name, values).dtype({DType::f32, DType::f16, DType::bf16});
    const int least = transpose ? 2 : 1;
    if (values.rank < least)
      argument.refuse("must have at least ", least, transpose ? " axes to be transposed" : " axis", ", found shape ",
                      shape_of(values));
    if (transpose) values_ = with_axes_exchanged(values, values.rank - 1, values.rank - 2);
    check_codes();
    check_scales();
  }

  /// An output must not overlap any other argument.
  void check_output(std::string_view name, const Tensor& output) const {
    Argument argument = check_(name, output).writable();
    if (name != values_name_) argument.apart_from(values_name_, values_);
    if (name != "codes") argument.apart_from("codes", q_.codes);
    if (name != "scales") argument.apart_from("scales", q_.scales);
    if (q_.tensor_scale) argument.apart_from("tensor_scale", *q_.tensor_scale);
  }

  /// Nothing, if the tensor is empty.
  [[nodiscard]] std::optional<Scaled> problem() const {
    if (values_.elements() == 0) return std::nullopt;
    const Format format = q_.packing == Packing::none   ? format_of(q_.codes.dtype)
                          : q_.packing == Packing::e2m1 ? Format::e2m1
                                                        : Format::i4;
    const auto max_of = [](auto type) { return decltype(type)::max; };
    Scaled problem{
        .values = memory_of(values_),
        .codes = memory_of(q_.codes),
        .scales = {.data = static_cast<std::byte*>(q_.scales.data),
                   .format = format_of(q_.scales.dtype),
                   .code_max = width(format) == 8 ? with_format<8>(format, max_of) : with_format<4>(format, max_of),
                   .tensor_scale = q_.tensor_scale ? static_cast<const float*>(q_.tensor_scale->data) : nullptr},
        .value_format = format_of(values_.dtype),
        .code_format = format,
        .columns = axis(0),
        .rows = {.size = 1, .block = 1}};

    // Under one scale, rows that follow each other in memory are one long row.
    int depth = 1;
    for (; !q_.block && depth < values_.rank; ++depth) {
      Scaled::Axis& columns = problem.columns;
      const Scaled::Axis next = axis(depth);
      if (next.size > 1 &&
          (next.values != columns.size * columns.values || next.codes != code_offset(format, columns.size)))
        break;
      columns.block = columns.size *= next.size;
    }
    if (depth < values_.rank) problem.rows = axis(depth++);
    for (; depth < values_.rank; ++depth) {
      if (axis(depth).size > 1) problem.batch_axis[problem.batch_rank++] = axis(depth);
    }
    return problem;
  }

 private:
  /// Depth 0 is the last axis.
  [[nodiscard]] int64_t block_length(int depth) const {
    if (!q_.block) return ScaleBlock::whole;
    return depth == 0 ? q_.block->columns : depth == 1 ? q_.block->rows : 1;
  }

  [[nodiscard]] Scaled::Axis axis(int depth) const {
    const int index = values_.rank - 1 - depth;
    const int64_t size = values_.shape[index];
    const int64_t block = std::min(size, block_length(depth));
    return {size, block, stride_bytes(values_, index), q_.codes.strides[index],
            block == size ? 0 : stride_bytes(q_.scales, index)};
  }

  void check_codes() const {
    Argument codes = check_("codes", q_.codes);
    Sizes shape = values_.shape;
    int64_t& columns = shape[values_.rank - 1];
    if (q_.packing == Packing::none) {
      codes.dtype({DType::e4m3, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz, DType::i8});
    } else {
      codes.dtype({DType::u8});
      if (columns % 2 != 0)
        refuse(operation_, values_name_, " must have an even number of columns for 4-bit codes, found ", columns);
      if (block_length(0) < columns && block_length(0) % 2 != 0) {
        refuse(operation_, "block must have an even number of columns for 4-bit codes, found ", block_length(0));
      }
      columns /= 2;
    }
    check_shape(codes, q_.codes, shape, values_.rank, "for these values");
    codes.contiguous_last_axis();
  }

  void check_scales() const {
    const Argument scales = check_aligned(check_, "scales", q_.scales).dtype({DType::f32, DType::e8m0, DType::e4m3});
    if (q_.tensor_scale) {
      const Argument argument = check_aligned(check_, "tensor_scale", *q_.tensor_scale).dtype({DType::f32});
      if (q_.tensor_scale->elements() != 1)
        argument.refuse("must have one element, found shape ", shape_of(*q_.tensor_scale));
    }
    if (!q_.block) {
      if (q_.scales.elements() != 1)
        scales.refuse("must have one element for the whole tensor, found shape ", shape_of(q_.scales));
      return;
    }
    if (q_.block->rows < 1 || q_.block->columns < 1) {
      refuse(operation_, "block must have positive sizes, found ", q_.block->rows, " by ", q_.block->columns);
    }
    Sizes shape{};
    for (int index = 0; index < values_.rank; ++index) {
      const int64_t size = values_.shape[index];
      shape[index] = size == 0 ? 0 : (size - 1) / block_length(values_.rank - 1 - index) + 1;
    }
    check_shape(scales, q_.scales, shape, values_.rank, "for this block");
  }

  std::string_view operation_;
  Checker check_;
  std::string_view values_name_;
  Tensor values_;  ///< With its axes in the order of the codes'.
  const Quantized& q_;
};

std::optional<layout::Quantize> quantize_problem(const Tensor& x, const Quantized& out, QuantizeOptions options) {
  const ScaledChecks checks("quantize", "x", x, options.transpose, out);
  checks.check_output("codes", out.codes);
  if (!options.given_scales) checks.check_output("scales", out.scales);
  const std::optional<Scaled> problem = checks.problem();
  if (!problem) return std::nullopt;
  return layout::Quantize{*problem, options.given_scales};
}

}  // namespace

size_t quantize_workspace(const Tensor& x, const Quantized& out, QuantizeOptions options, std::string_view kernel) {
  const auto problem = quantize_problem(x, out, options);
  return problem ? quantize_kernels.workspace(*problem, x.device, kernel) : 0;
}

void quantize(const Tensor& x, const Quantized& out, QuantizeOptions options, const Context& context) {
  if (const auto problem = quantize_problem(x, out, options)) quantize_kernels.run(*problem, x.device, context);
}

void dequantize(const Quantized& x, const Tensor& out, bool transpose, const Context& context) {
  const ScaledChecks checks("dequantize", "out", out, transpose, x);
  checks.check_output("out", out);
  if (const auto problem = checks.problem()) dequantize_kernels.run({*problem}, out.device, context);
}

}  // namespace tegula
