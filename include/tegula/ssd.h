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

}  // namespace tegula
