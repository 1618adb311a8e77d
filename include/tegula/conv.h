// The causal depthwise convolution in front of a Mamba scan. For each channel, with a width of 2 to 4:
//
//   out[t] = silu(bias + sum over k of weight[k] * x[t - (width - 1) + k])
//
// A state is the inputs that came before a sequence, oldest first. Without one, they are zeros.
#pragma once

#include <optional>

#include "tegula/context.h"
#include "tegula/ssd.h"
#include "tegula/tensor.h"

namespace tegula {

/// Every tensor of floats is float32, float16 or bfloat16, with any strides.
struct CausalConv {
  Tensor x;                         ///< [batch, length, channels]
  Tensor weight;                    ///< [channels, width], in a type of its own, as are the bias and the states.
  std::optional<Tensor> bias = {};  ///< [channels]
  bool silu = true;

  /// These mean what they do in `SsdScan`, but states are [slots, channels, width - 1]. Tokens that `cu_seqlens` leaves
  /// out are not read, and give zeros.
  std::optional<Tensor> cu_seqlens = {};
  std::optional<Tensor> seq_idx = {};
  std::optional<StatePool> initial = {};
  int64_t pad_slot = -1;
};

/// `out` is like x, and must overlap no other tensor. `final` may be the initial pool. Needs no workspace.
void causal_conv(const CausalConv& conv, const Tensor& out, const std::optional<StatePool>& final = {},
                 const Context& context = {});

/// Each has the shape and type of the tensor that it is the gradient of. States have an entry for each sequence of
/// `cu_seqlens`, or else for each row: a pool with slots has no gradient.
struct CausalConvGradients {
  Tensor out;                        ///< Read, as is `final`. The others are written.
  std::optional<Tensor> final = {};  ///< Left out, zeros.
  Tensor x;
  Tensor weight;
  std::optional<Tensor> bias = {};     ///< Given exactly if the convolution has one.
  std::optional<Tensor> initial = {};  ///< Left out, it is not computed.
};

size_t causal_conv_backward_workspace(const CausalConv& conv, const CausalConvGradients& gradients,
                                      std::string_view kernel = {});

/// Gives the same bits from run to run.
void causal_conv_backward(const CausalConv& conv, const CausalConvGradients& gradients, const Context& context = {});

/// The same convolution for the next few tokens of each row, on a pool of states that changes in place.
struct CausalConvStep {
  Tensor state;  ///< [slots, channels, size]: the latest inputs, of which there are at least width - 1.
  Tensor x;      ///< [batch, tokens, channels]
  Tensor weight;
  Tensor out;  ///< Like x.
  std::optional<Tensor> bias = {};
  bool silu = true;

  /// [batch], as in `StatePool`. A row with no slot gives zeros, and no two rows may have the same.
  std::optional<Tensor> slots = {};

  /// [batch] tokens seen so far. With these, a state is a ring that has token t at t % size.
  std::optional<Tensor> positions = {};

  int64_t pad_slot = -1;
};

/// Needs no workspace.
void causal_conv_step(const CausalConvStep& step, const Context& context = {});

}  // namespace tegula
