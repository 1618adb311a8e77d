// What a decode kernel receives. Shapes and types have been checked. The contents of index tensors have been checked
// only where they are in CPU memory and a CPU kernel runs, so the accessors here keep every read in bounds.
#pragma once

#include "tegula/math/cache_formats.h"
#include "tegula/math/divider.h"
#include "tegula/math/integer.h"
#include "tegula/math/softmax.h"

#include "runtime/operation.h"
#include "runtime/view.h"

namespace tegula::mla {

constexpr int no_page = -1;

/// Where each request's tokens lie in the pool.
struct Pages {
  const int* table = nullptr;   ///< [request, entry]. Without it, request i has page i.
  int64_t stride = 0;           ///< Between the table's rows; 0 with `starts`.
  const int* starts = nullptr;  ///< Of each request's entries.
  int entries = 1;              ///< In a row of `table`; 1 without a table.
  int size = 1;                 ///< Tokens in a page: at least 1.
  int count = 0;                ///< Pages in the pool.
  Divider by_size = {};

  /// The entries that belong to one request.
  struct Span {
    int first;
    int count;
  };

  [[nodiscard]] TEGULA_HOST_DEVICE Span span(int request) const {
    if (starts == nullptr) return {0, entries};
    const int first = starts[request];
    const int end = starts[request + 1];
    if (first < 0 || end < first || end > entries) return {0, 0};
    return {first, end - first};
  }

  /// The page in an entry of the request's span, or `no_page` if that is outside the pool.
  [[nodiscard]] TEGULA_HOST_DEVICE int page(int request, int entry) const {
    const int page = table != nullptr ? table[request * stride + entry] : request;
    return page < 0 || page >= count ? no_page : page;
  }
};

/// The keys that a sparse call takes from one pool.
struct KeyList {
  const int* indices = nullptr;  ///< [batch, query, topk]: slots of the pool.
  const int* lengths = nullptr;  ///< Optional: [batch].
  int64_t strides[2] = {};
  int topk = 0;
  int slots = 0;  ///< In the pool.
  Divider by_page_size = {};

  [[nodiscard]] TEGULA_HOST_DEVICE int count(int index) const {
    return lengths != nullptr ? within(lengths[index], 0, topk) : topk;
  }
};

/// Where a key lies. With `no_page`, a sparse call ignores the key, and a dense one must give NaN.
struct Slot {
  int page;
  int token;
  int pool;  ///< 1 for the second pool of a sparse call.
};

/// Queries that have the same keys. In a sparse call, each query token is a request of its own.
struct Request {
  int index;        ///< On the batch axis.
  int first_query;  ///< On the query axis of q, out, lse and mask: 0 unless queries are ragged or the call is sparse.
  int queries;
  int first_entry;  ///< In the page table. In a sparse call, the first key that comes from the second pool.
  int length;       ///< 0 in a broken request.
  bool broken;      ///< Its length does not fit its pages, or its queries the mask: the result must be NaN.
};

/// A run of the query axis.
struct QueryRange {
  int begin;
  int end;
};

/// `batch` may be 0 when queries are ragged, and `rope_width` may be 0. The other sizes are positive.
struct Problem {
  static constexpr int max_length = 1 << 30;

  int batch;
  int queries;  ///< The length of the query axis: for each request, or for all together when they are ragged.
  int heads;
  int kv_heads;
  int value_width;
  int rope_width;
  Divider by_group;  ///< By the query heads for each KV head.
  Divider by_queries;

  /// [request, query, head, column], with a last stride of 1, in one 16-bit type unless the queries are e4m3. When
  /// queries are ragged, the first stride is 0, here and in `lse` and `mask`. A RoPE part has its own view even if the
  /// caller's is joined.
  View<4> q_latent;
  View<4> q_rope;
  View<4> out;

  /// [page, token, KV head, column]. In a quantized format, strides count bytes, `latent` has the true distance between
  /// rows, and `rope` begins at the format's RoPE columns, even if those are a part of the value.
  View<4> latent;
  View<4> rope;
  View<4> extra;  ///< The second pool. Its rows are joined.

  View<3> lse;         ///< Optional.
  View<3> max_scores;  ///< Optional. `finish_row` takes them from the softmax's base, which then may have no slack.
  View<3> mask;        ///< Optional: [request, query, new key], in bytes.
  View<1> sinks;
  const int* lengths;       ///< In a dense call.
  const int* query_starts;  ///< Optional.
  Pages pages;              ///< A sparse call has only the first pool's sizes here.
  KeyList lists[2];         ///< In a sparse call, for each pool.
  const float* q_scale;     ///< Optional, as is `cache_scale`.
  const float* cache_scale;
  void* schedule;  ///< Optional: an entry of `Schedule` for each request.

  int mask_columns;
  float log2_scale;  ///< `score_scale` without the scales that lie in device memory.
  float empty_lse;
  bool causal;
  bool batch_invariant;
  bool sparse;
  CacheFormat format;

  [[nodiscard]] TEGULA_HOST_DEVICE bool fp8_queries() const { return q_latent.dtype == DType::e4m3; }

  /// Turns a product of query and key into a base-2 score.
  [[nodiscard]] TEGULA_HOST_DEVICE float score_scale() const {
    return log2_scale * (q_scale != nullptr ? *q_scale : 1.0F) * value_scale();
  }

  [[nodiscard]] TEGULA_HOST_DEVICE float value_scale() const { return cache_scale != nullptr ? *cache_scale : 1.0F; }

  [[nodiscard]] TEGULA_HOST_DEVICE int group() const { return by_group.divisor(); }

  [[nodiscard]] TEGULA_HOST_DEVICE bool ragged() const { return query_starts != nullptr; }

  /// Query tokens in the whole call.
  [[nodiscard]] TEGULA_HOST_DEVICE int tokens() const { return ragged() ? queries : batch * queries; }

  /// For ragged queries, and `index` up to `batch`.
  [[nodiscard]] TEGULA_HOST_DEVICE int query_start(int index) const { return within(query_starts[index], 0, queries); }

  /// The part of the query axis that requests own. The rest is padding, which gets zeros and `empty_lse`.
  [[nodiscard]] TEGULA_HOST_DEVICE QueryRange owned_queries() const {
    return ragged() ? QueryRange{query_start(0), query_start(batch)} : QueryRange{0, queries};
  }

  /// The bound of the numbers that `request` and `key_count` take.
  [[nodiscard]] TEGULA_HOST_DEVICE int requests() const { return sparse ? batch * queries : batch; }

  /// Of each request, when queries are not ragged.
  [[nodiscard]] TEGULA_HOST_DEVICE int request_queries() const { return sparse ? 1 : queries; }

  /// No request that is not broken has more keys.
  [[nodiscard]] TEGULA_HOST_DEVICE int most_keys() const {
    const int64_t keys = sparse ? lists[0].topk + lists[1].topk : int64_t{pages.entries} * pages.size;
    return static_cast<int>(smaller<int64_t>(keys, max_length));
  }

  /// A request's length from the fewest loads. That of a broken request may be anything.
  [[nodiscard]] TEGULA_HOST_DEVICE int key_count(int number) const {
    if (!sparse) return lengths[number];
    const int index = by_queries.quotient(number);
    return lists[0].count(index) + lists[1].count(index);
  }

  [[nodiscard]] TEGULA_HOST_DEVICE Request request(int number) const {
    return sparse ? sparse_request(number) : dense_request(number);
  }

  [[nodiscard]] TEGULA_HOST_DEVICE Request sparse_request(int token) const {
    const auto [index, query] = by_queries.divide(token);
    const int first_keys = lists[0].count(index);
    return {index, query, 1, first_keys, first_keys + lists[1].count(index), false};
  }

  [[nodiscard]] TEGULA_HOST_DEVICE Request dense_request(int index) const {
    const int length = lengths[index];
    const Pages::Span span = pages.span(index);
    const int first = ragged() ? query_start(index) : 0;
    const int count = ragged() ? larger(query_start(index + 1) - first, 0) : queries;
    const bool broken = length < 0 || length > max_length || length > int64_t{span.count} * pages.size ||
                        (mask && count > mask_columns);
    return {index, first, count, span.first, broken ? 0 : length, broken};
  }

  /// In a dense call, the page that holds a key below the request's length, or `no_page`.
  [[nodiscard]] TEGULA_HOST_DEVICE int page_of(const Request& request, int key) const {
    return pages.page(request.index, request.first_entry + pages.by_size.quotient(key));
  }

  /// The index, or the entry of the page table, that leads to a key below the request's length; null without a table.
  [[nodiscard]] TEGULA_HOST_DEVICE const int* entry_of(const Request& request, int key) const {
    if (!sparse) {
      if (pages.table == nullptr) return nullptr;
      return pages.table + (request.index * pages.stride + request.first_entry + pages.by_size.quotient(key));
    }
    const bool second = key >= request.first_entry;
    const KeyList& list = lists[second ? 1 : 0];
    return list.indices + (request.index * list.strides[0] + request.first_query * list.strides[1] + key -
                           (second ? request.first_entry : 0));
  }

  /// The two halves of `slot_of`. A GPU thread waits only at the second, so it can load entries well ahead.
  [[nodiscard]] TEGULA_HOST_DEVICE int load_entry(const Request& request, int key) const {
    return sparse || pages.table != nullptr ? *entry_of(request, key) : request.index;
  }
  [[nodiscard]] TEGULA_HOST_DEVICE Slot slot_from(int entry, const Request& request, int key) const {
    if (!sparse) return {entry < 0 || entry >= pages.count ? no_page : entry, pages.by_size.divide(key).remainder, 0};
    const int pool = key >= request.first_entry ? 1 : 0;
    const auto [page, token] = lists[pool].by_page_size.divide(larger(entry, 0));
    return {entry < 0 || entry >= lists[pool].slots ? no_page : page, token, pool};
  }

  /// For a key below the request's length.
  [[nodiscard]] TEGULA_HOST_DEVICE Slot slot_of(const Request& request, int key) const {
    return slot_from(load_entry(request, key), request, key);
  }

  /// The row in a slot, which converts to false for `no_page`.
  template <class Format>
  [[nodiscard]] TEGULA_HOST_DEVICE cache::Row row_at(const Slot& slot, int kv_head) const {
    if (slot.page == no_page) return {};
    const auto start = [&](const View<4>& view) {
      return static_cast<std::byte*>(view.data) + view.offset(slot.page, slot.token, kv_head) * Format::stride_bytes;
    };
    std::byte* codes = start(slot.pool != 0 ? extra : latent);
    if constexpr (Format::scaled) {
      const int page_size = slot.pool != 0 ? lists[1].by_page_size.divisor() : pages.size;
      return {codes, codes + Format::rope_offset, codes + Format::to_scales(slot.token, page_size)};
    } else {
      return {codes, slot.pool != 0 ? codes + value_width * Format::stride_bytes : start(rope)};
    }
  }

  template <class Format>
  [[nodiscard]] TEGULA_HOST_DEVICE cache::Row row_of(const Request& request, int key, int kv_head) const {
    return row_at<Format>(slot_of(request, key), kv_head);
  }

  /// Every query of the request sees all keys below this one.
  [[nodiscard]] TEGULA_HOST_DEVICE int unmasked_keys(const Request& request) const {
    return larger(request.length - (mask ? request.queries : causal ? request.queries - 1 : 0), 0);
  }

  /// A query, counted within its request, sees no key from this one on.
  [[nodiscard]] TEGULA_HOST_DEVICE int key_limit(const Request& request, int query) const {
    return causal ? larger(request.length - request.queries + query + 1, 0) : request.length;
  }

  [[nodiscard]] TEGULA_HOST_DEVICE bool sees(const Request& request, int query, int key) const {
    if (key >= key_limit(request, query)) return false;
    const int new_key = key - (request.length - request.queries);
    return !mask || new_key < 0 || *mask.at<uint8_t>(request.index, request.first_query + query, new_key) != 0;
  }

  /// A head's sink as a base-2 score.
  [[nodiscard]] TEGULA_HOST_DEVICE float sink(int head) const {
    return sinks ? *sinks.at<float>(head) * log2_e : -infinity;
  }

  /// What turns a row's weighted sum of cached values into its output.
  [[nodiscard]] TEGULA_HOST_DEVICE float normalizer(const Softmax& softmax, int head) const {
    return softmax.normalizer(sink(head)) * value_scale();
  }

  /// The softmax's base must be the row's largest score.
  TEGULA_HOST_DEVICE void write_max_score(const Softmax& softmax, int request, int query, int head) const {
    *max_scores.at<float>(request, query, head) = softmax.sum > 0 ? softmax.base * ln_2 : softmax.log_sum(-infinity);
  }

  /// Writes a row's statistics, and returns its normalizer. `query` is on the query axis.
  TEGULA_HOST_DEVICE float finish_row(const Softmax& softmax, int request, int query, int head) const {
    if (lse) *lse.at<float>(request, query, head) = softmax.log_sum(empty_lse);
    if (max_scores) write_max_score(softmax, request, query, head);
    return normalizer(softmax, head);
  }
};

extern const Kernel<Problem> decode_sm90;
extern const Kernel<Problem> decode_gpu;

}  // namespace tegula::mla
