#include "tegula/layout.h"

#include <tvm/ffi/container/shape.h>

#include "bindings/call.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;
using KernelName = ffi::Optional<ffi::String>;

void run_permute(AnyView x, ffi::Shape dims, AnyView out, KernelName kernel) {
  Call call("permute", std::move(kernel));
  const Tensor source = call.tensor("x", x);
  permute(source, std::span(dims.data(), dims.size()), call.tensor("out", out), call.context(source.device));
}

void run_transpose(AnyView x, int64_t dim0, int64_t dim1, AnyView out, KernelName kernel) {
  Call call("transpose", std::move(kernel));
  const Tensor source = call.tensor("x", x);
  transpose(source, dim0, dim1, call.tensor("out", out), call.context(source.device));
}

void run_convert(AnyView x, AnyView out, KernelName kernel) {
  Call call("convert", std::move(kernel));
  const Tensor source = call.tensor("x", x);
  convert(source, call.tensor("out", out), call.context(source.device));
}

using Length = ffi::Optional<int64_t>;

/// The block's sizes are None if the tensor has one scale. `packing` is the number of a `Packing`.
Quantized quantized(const Call& call, AnyView codes, AnyView scales, const Length& block_rows,
                    const Length& block_columns, int packing, AnyView tensor_scale) {
  Quantized result{.codes = call.tensor("codes", codes),
                   .scales = call.tensor("scales", scales),
                   .packing = static_cast<Packing>(packing),
                   .tensor_scale = call.optional("tensor_scale", tensor_scale)};
  if (block_rows.has_value()) result.block = ScaleBlock{block_rows.value(), block_columns.value()};
  return result;
}

void run_quantize(AnyView x, AnyView codes, AnyView scales, const Length& block_rows, const Length& block_columns,
                  int packing, AnyView tensor_scale, bool transpose, bool given_scales, KernelName kernel) {
  Call call("quantize", std::move(kernel));
  const Tensor source = call.tensor("x", x);
  const Quantized out = quantized(call, codes, scales, block_rows, block_columns, packing, tensor_scale);
  const QuantizeOptions options{.transpose = transpose, .given_scales = given_scales};
  quantize(source, out, options, call.context(source.device));
}

void run_dequantize(AnyView out, AnyView codes, AnyView scales, const Length& block_rows, const Length& block_columns,
                    int packing, AnyView tensor_scale, bool transpose, KernelName kernel) {
  Call call("dequantize", std::move(kernel));
  const Quantized source = quantized(call, codes, scales, block_rows, block_columns, packing, tensor_scale);
  dequantize(source, call.tensor("out", out), transpose, call.context(source.codes.device));
}

}  // namespace

TEGULA_EXPORT(run_permute);
TEGULA_EXPORT(run_transpose);
TEGULA_EXPORT(run_convert);
TEGULA_EXPORT(run_quantize);
TEGULA_EXPORT(run_dequantize);

}  // namespace tegula::bindings
