// Multi-head latent attention over a cache. Each cached token is one row for each KV head: the whole row is its key,
// and the leading `value_width` columns, the latent part, are its value. The rest is the RoPE part.
//
// Query head h uses KV head h / (heads / kv_heads). Every last axis has stride 1; other strides are free.
#pragma once

#include <limits>
#include <optional>
#include <span>

#include "tegula/cache_format.h"
#include "tegula/context.h"
#include "tegula/tensor.h"

namespace tegula {

/// Index tensors are int32. A request whose length or pages lie outside the table or the pool is refused on
/// the CPU. On a GPU its output is NaN, and nothing else is harmed.
struct MlaDecode {
  Tensor q;             ///< [batch, queries, heads, width]: bfloat16 or float16; for an e4m3 cache, e4m3 too.
  Tensor cache;         ///< [pages, page_size, kv_heads, width], in q's type unless `format` says otherwise.
  Tensor lengths = {};  ///< [batch]: cached tokens, of which the last ones are the queries' own. Unset when sparse.
  Tensor out;           ///< Like q, with `value_width` columns. bfloat16 for e4m3 queries.
  std::optional<Tensor> lse = {};  ///< Like q without its last axis, in float32: the natural log-sum-exp of scores.

  /// [batch, max_pages]; with `page_starts`, [entries]. Left out, request i has page i alone.
  std::optional<Tensor> page_table = {};
  std::optional<Tensor> page_starts = {};  ///< [batch + 1]: where each request's entries begin.

  /// [batch + 1] ascending starts. With it, one axis of tokens replaces [batch, queries] in q, q_rope, out, lse and
  /// mask. Tokens that belong to no request see no key.
  std::optional<Tensor> query_starts = {};

  /// The RoPE part as a tensor of its own. Then q, or the cache, holds only the latent part.
  std::optional<Tensor> q_rope = {};
  std::optional<Tensor> cache_rope = {};

  /// Of a request's last n keys, where n is its number of queries, query i sees key j if j <= i (when `causal`) and
  /// if mask[request, i, j] is set (when given). It sees all earlier keys.
  bool causal = false;
  std::optional<Tensor> mask = {};  ///< [batch, queries, at least n]: bool or uint8.

  std::optional<Tensor> sinks = {};  ///< [heads] float32: out is multiplied by sigmoid(lse - sink).
  std::optional<float> scale = {};   ///< Of the scores. Left out, width^-0.5.

  /// A row that sees no key gets zeros, and this as its lse.
  float empty_lse = -std::numeric_limits<float>::infinity();

  /// What `mla_schedule` wrote for a batch of this size, so that shared prefixes are read once. If lengths or pages
  /// have changed since, the call may be slower, but is never wrong.
  std::optional<Tensor> schedule = {};

  /// Makes the bits of a request's result independent of the other requests.
  bool batch_invariant = false;

  /// A quantized cache has a one-byte type, and its last axis is a token's bytes.
  CacheFormat format = CacheFormat::plain;
  std::optional<Tensor> cache_scale = {};  ///< One float32, for the formats e4m3 and e5m2.
  std::optional<Tensor> q_scale = {};      ///< One float32, for e4m3 queries.

  /// Makes the call sparse: [batch, queries, topk] slots, each page * page_size + token, which are the keys of one
  /// query. Slots outside the pool are ignored. Here one axis of tokens may replace [batch, queries] in every tensor.
  /// A sparse call has no lengths, page table, query starts, masks or schedule.
  std::optional<Tensor> indices = {};
  std::optional<Tensor> topk_length = {};  ///< [batch], or [tokens]: only so many leading indices count.

  /// A second pool, with a page size of its own, whose keys fall under the same softmax.
  std::optional<Tensor> extra_cache = {};
  std::optional<Tensor> extra_indices = {};
  std::optional<Tensor> extra_topk_length = {};

  std::optional<Tensor> max_scores = {};  ///< Like lse: a row's largest score, or -infinity if it sees no key.
};

size_t mla_decode_workspace(const MlaDecode& decode, std::string_view kernel = {});
void mla_decode(const MlaDecode& decode, const Context& context = {});

/// Tokens, and their slots in a cache.
struct MlaTokens {
  Tensor cache;  ///< As in `MlaDecode`, as are `format`, `cache_scale` and `cache_rope`.
  Tensor slots;  ///< [tokens] int32 or int64: each is page * page_size + token.

  /// [tokens, kv_heads, columns], or [tokens, columns] for one KV head: bfloat16, float16 or float32. It has a row's
  /// leading columns, and `rope` the rest, if there are any.
  Tensor latent;
  std::optional<Tensor> rope = {};

  CacheFormat format = CacheFormat::plain;
  std::optional<Tensor> cache_scale = {};
  std::optional<Tensor> cache_rope = {};
};

/// Quantizes the tokens into their slots, which must differ. A negative slot is skipped. One past the pool is refused
/// on the CPU, and skipped on a GPU.
void mla_write(const MlaTokens& tokens, const Context& context = {});

/// Dequantizes the slots into `latent` and `rope`. A slot outside the pool gives zeros.
void mla_gather(const MlaTokens& tokens, const Context& context = {});

/// Finds the requests that begin with the same pages. One schedule serves every layer of a step.
struct MlaSchedule {
  static constexpr int columns = 6;

  Tensor lengths;  ///< As in `MlaDecode`, as are `page_table` and `page_starts`.
  Tensor page_table;
  int64_t page_size = 0;
  Tensor out;  ///< [batch, columns]: int32 and contiguous.
  std::optional<Tensor> page_starts = {};
};

void mla_schedule(const MlaSchedule& schedule, const Context& context = {});

/// Attention over some of the keys. A row whose lse is infinite, of either sign, is empty, and its `out` is ignored.
struct PartialAttention {
  Tensor out;  ///< [batch, queries, heads, width] or [tokens, heads, width]: float32, float16 or bfloat16.
  Tensor lse;  ///< Like `out` without its last axis, in float32 and natural units.
};

constexpr int max_merged_parts = 32;

/// Joins attention over disjoint sets of keys. Where every part is empty, `merged` gets zeros and -infinity.
void merge_attention(std::span<const PartialAttention> parts, const PartialAttention& merged,
                     const Context& context = {});

}  // namespace tegula
