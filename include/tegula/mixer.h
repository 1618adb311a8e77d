// All of a Mamba-2 layer between its two projections:
//
//   z, xBC, dt = split(zxbcdt)
//   x, B, C = split(causal_conv(xBC))
//   y = ssd_scan(x, dt, A, B, C, D, dt_bias, softplus)
//   out = rms_norm(y, norm_weight, z), or y * silu(z) without a weight
//
// `Context::kernel` forces the kernel of the scan or its step. `Context::allocate` may be called once for each stage.
#pragma once

#include <limits>
#include <optional>

#include "tegula/context.h"
#include "tegula/tensor.h"

namespace tegula {

/// There are as many heads as A has values. With inner = heads * head_dim, the convolution has inner + 2 * groups *
/// state channels, and a token of zxbcdt has inner + those + heads. Each tensor is float32, float16 or bfloat16.
struct MixerWeights {
  Tensor conv_weight;                      ///< [channels, width]
  std::optional<Tensor> conv_bias = {};    ///< [channels]
  std::optional<Tensor> dt_bias = {};      ///< [heads]
  Tensor A;                                ///< [heads]
  std::optional<Tensor> D = {};            ///< [heads] or [heads, head_dim]
  std::optional<Tensor> norm_weight = {};  ///< [inner]
};

struct MixerOptions {
  int64_t groups = 1;
  bool silu = true;  ///< After the convolution.
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();
  float eps = 1e-5F;
  std::optional<int64_t> norm_group_size = {};  ///< Left out, inner / groups.
  bool norm_before_gate = false;
  int64_t pad_slot = -1;
};

/// The states of the convolution and of the scan, as in `CausalConv` and `SsdScan`. Slots serve both.
struct MixerStates {
  std::optional<Tensor> conv = {};  ///< [slots, channels, width - 1]
  std::optional<Tensor> scan = {};  ///< [slots, heads, head_dim, state]
  std::optional<Tensor> slots = {};
};

/// Tensors of [batch, length, ...] have zxbcdt's type. With a norm, one stride must step through all their tokens.
struct Mamba2Mixer {
  Tensor zxbcdt;  ///< [batch, length, inner + channels + heads]
  MixerWeights weights;
  MixerOptions options = {};
  std::optional<Tensor> cu_seqlens = {};  ///< As in `SsdScan`, as is seq_idx.
  std::optional<Tensor> seq_idx = {};
  MixerStates initial = {};

  /// [batch, length, channels] of scratch memory. The backward pass fills it again, so it need not be kept.
  Tensor convolved;

  /// [batch, length, inner], exactly if there is a norm: y, which the forward pass writes and the backward pass reads.
  std::optional<Tensor> scanned = {};
};

size_t mamba2_mixer_workspace(const Mamba2Mixer& mixer, const Tensor& out, const MixerStates& final = {},
                              std::string_view kernel = {});

/// `out` is [batch, length, inner]. `final` may be the initial states.
void mamba2_mixer(const Mamba2Mixer& mixer, const Tensor& out, const MixerStates& final = {},
                  const Context& context = {});

/// Each has the shape and type of the tensor that it is the gradient of. A pool with slots has none.
struct Mamba2MixerGradients {
  Tensor out;  ///< Read, as are the final states'. The others are written.
  std::optional<Tensor> final_conv = {};
  std::optional<Tensor> final_scan = {};
  Tensor zxbcdt;
  MixerWeights weights;                     ///< Each is given exactly if the mixer has it.
  std::optional<Tensor> initial_conv = {};  ///< Left out, it is not computed; likewise the next.
  std::optional<Tensor> initial_scan = {};
  Tensor convolved;  ///< Scratch memory.
};

size_t mamba2_mixer_backward_workspace(const Mamba2Mixer& mixer, const Mamba2MixerGradients& gradients,
                                       std::string_view kernel = {});

/// Gives the same bits from run to run.
void mamba2_mixer_backward(const Mamba2Mixer& mixer, const Mamba2MixerGradients& gradients,
                           const Context& context = {});

/// The same for the next token, or the next few, of each row, on pools of states that change in place.
struct Mamba2MixerStep {
  Tensor conv_state;  ///< [slots, channels, size]: the latest inputs, of which there are at least width - 1.
  Tensor state;       ///< [slots, heads, head_dim, state]
  Tensor zxbcdt;      ///< [batch, tokens, inner + channels + heads]
  Tensor out;         ///< [batch, tokens, inner]
  MixerWeights weights;
  MixerOptions options = {};
  std::optional<Tensor> slots = {};  ///< [batch] distinct slots. A row with none changes no state.
};

size_t mamba2_mixer_step_workspace(const Mamba2MixerStep& step);
void mamba2_mixer_step(const Mamba2MixerStep& step, const Context& context = {});

}  // namespace tegula
