// The grouped, gated RMS norm. Over each group of `group_size` neighbouring channels of a row:
//
//   norm(u) = u / sqrt(mean(u * u) + eps) * weight + bias
//   out = norm(x) * silu(z) if norm_before_gate, and norm(x * silu(z)) otherwise
#pragma once

#include <optional>

#include "tegula/context.h"
#include "tegula/tensor.h"

namespace tegula {

/// Tensors are float32, float16 or bfloat16, with any strides.
struct RmsNorm {
  Tensor x;                         ///< [rows, channels]
  Tensor weight;                    ///< [channels], in any of the types, as is bias.
  std::optional<Tensor> bias = {};  ///< [channels]
  std::optional<Tensor> z = {};     ///< Like x.
  float eps = 1e-6F;
  std::optional<int64_t> group_size = {};  ///< Divides the channels. Left out, a row is one group.
  bool norm_before_gate = true;
};

/// `out` is like x, and must overlap no input. Needs no workspace.
void rms_norm(const RmsNorm& norm, const Tensor& out, const Context& context = {});

/// Each has the shape and type of the tensor that it is the gradient of. `out` is read, and the others are written.
struct RmsNormGradients {
  Tensor out;
  Tensor x;
  Tensor weight;
  std::optional<Tensor> bias = {};  ///< Given exactly if the norm has one, as is z.
  std::optional<Tensor> z = {};
};

size_t rms_norm_backward_workspace(const RmsNorm& norm, const RmsNormGradients& gradients,
                                   std::string_view kernel = {});

/// Gives the same bits from run to run.
void rms_norm_backward(const RmsNorm& norm, const RmsNormGradients& gradients, const Context& context = {});

}  // namespace tegula
