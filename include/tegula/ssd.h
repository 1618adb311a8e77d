// The Mamba-2 scan. For each head, with a state S of [head_dim, state]:
//
//   d = clamp(softplus(dt + dt_bias), dt_min, dt_max)
//   S = exp(d * A) * S + d * outer(x, B)
//   out = (S @ C + D * x) * silu(z)
//
// Head h uses group h / (heads / groups).
#pragma once

#include <limits>
#include <optional>

#include "tegula/context.h"
#include "tegula/tensor.h"

namespace tegula {

/// States of [slots, heads, head_dim, state] in float32, float16 or bfloat16, and which of them are meant.
struct StatePool {
  Tensor states;

  /// An int32 or int64 slot for each entry. One that is outside the pool, or equals `pad_slot`, means no state: zeros
  /// are read and nothing is written. Left out, entry i has slot i.
  std::optional<Tensor> slots = {};
};

/// For packed tokens, the batch axis may be left off all the tensors that have one. `out` must overlap no other tensor.
struct SsdScan {
  Tensor x;                            ///< [batch, length, heads, head_dim]: float32, float16 or bfloat16.
  Tensor dt;                           ///< [batch, length, heads], in any of those types, as are A, D and dt_bias.
  Tensor A;                            ///< [heads]
  Tensor B;                            ///< [batch, length, groups, state], in x's type.
  Tensor C;                            ///< Like B.
  Tensor out;                          ///< Like x.
  std::optional<Tensor> D = {};        ///< [heads] or [heads, head_dim]
  std::optional<Tensor> z = {};        ///< Like x.
  std::optional<Tensor> dt_bias = {};  ///< [heads]
  bool dt_softplus = false;
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();

  /// Each row of the batch is one sequence, unless one of these two cuts it.
  std::optional<Tensor> cu_seqlens = {};  ///< [sequences + 1] ascending starts, for a batch of 1.
  std::optional<Tensor> seq_idx = {};     ///< [batch, length]: a sequence starts wherever the value changes.

  /// An entry for each sequence. With `seq_idx`, slots are looked up by its values; if no slots are given, there is an
  /// entry for each row, for the row's start or end. A sequence may read and write one slot, but not another's.
  std::optional<StatePool> initial = {};
  std::optional<StatePool> final = {};

  /// Entry i of `saved` gets the state after token `save_positions[i]`, counted as row * length + token. Positions
  /// ascend, apart from negative ones, which are skipped.
  std::optional<Tensor> save_positions = {};
  std::optional<StatePool> saved = {};

  int64_t pad_slot = -1;
};

size_t ssd_scan_workspace(const SsdScan& scan, std::string_view kernel = {});
void ssd_scan(const SsdScan& scan, const Context& context = {});

/// Each has the shape and type of the tensor that it is the gradient of, and any strides: they may be slices of one
/// packed tensor. States have an entry for each sequence of `cu_seqlens`, or else for each row. A pool with slots has
/// no gradient, and nor have saved states.
struct SsdScanGradients {
  Tensor out;                        ///< Read, as is `final`. The others are written.
  std::optional<Tensor> final = {};  ///< Left out, zeros.
  Tensor x;
  Tensor dt;
  Tensor A;
  Tensor B;
  Tensor C;
  std::optional<Tensor> D = {};  ///< Given exactly if the scan has one, as are z and dt_bias.
  std::optional<Tensor> z = {};
  std::optional<Tensor> dt_bias = {};
  std::optional<Tensor> initial = {};  ///< Left out, it is not computed.
};

size_t ssd_scan_backward_workspace(const SsdScan& scan, const SsdScanGradients& gradients,
                                   std::string_view kernel = {});

/// Looks only at the scan's inputs, and gives the same bits from run to run.
void ssd_scan_backward(const SsdScan& scan, const SsdScanGradients& gradients, const Context& context = {});

/// The same recurrence for the next token, or the next few, of each row, on a pool of states. Every tensor has its own
/// type (float32, float16 or bfloat16) and any strides. The tokens axis may be left off all that have it.
///
/// A state of [slots, channels, state] selects the Mamba-1 form, in which no tensor has a heads or groups axis.
struct SsdStep {
  Tensor state;                        ///< [slots, heads, head_dim, state], read and written.
  Tensor x;                            ///< [batch, tokens, heads, head_dim]
  Tensor dt;                           ///< [batch, tokens, heads], or like x.
  Tensor A;                            ///< [heads] or [heads, head_dim, state]
  Tensor B;                            ///< [batch, tokens, groups, state]
  Tensor C;                            ///< Like B.
  Tensor out;                          ///< Like x. It must overlap no other tensor.
  std::optional<Tensor> D = {};        ///< [heads] or [heads, head_dim]
  std::optional<Tensor> z = {};        ///< Like x.
  std::optional<Tensor> dt_bias = {};  ///< [heads] or [heads, head_dim]
  bool dt_softplus = false;
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();

  /// [batch] slots to read, as in `StatePool`. A row with no state to read and none to write gives zeros.
  std::optional<Tensor> slots = {};

  /// [batch] slots for the last state, or [batch, tokens] for the state after each token. Left out, a row writes the
  /// slot that it read. No row may write a slot that another row uses.
  std::optional<Tensor> write_slots = {};

  int64_t pad_slot = -1;
};

/// Needs no workspace.
void ssd_step(const SsdStep& step, const Context& context = {});

}  // namespace tegula
