// What a decode kernel receives. Shapes and types have been checked. The contents of index tensors have been checked
// only where they are in CPU memory and a CPU kernel runs, so the accessors here keep every read in bounds.
#pragma once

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

struct Request {
  int index;
  int first_query;  ///< On the query axis of q, out, lse and mask: 0 unless queries are ragged.
  int queries;
  int first_entry;  ///< In the page table.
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

  /// [request, query, head, column], in one 16-bit type and with a last stride of 1. When queries are ragged, the first
  /// stride is 0, here and in `lse` and `mask`. A RoPE part has its own view even if the caller's is joined.
  View<4> q_latent;
  View<4> q_rope;
  View<4> out;
  View<4> latent;  ///< [page, token, KV head, column], as is `rope`.
  View<4> rope;
  View<3> lse;   ///< Optional.
  View<3> mask;  ///< Optional: [request, query, new key], in bytes.
  View<1> sinks;
  const int* lengths;
  const int* query_starts;  ///< Optional.
  Pages pages;
  void* schedule;  ///< Optional: an entry of `Schedule` for each request.

  int mask_columns;
  float log2_scale;  ///< Turns a product of query and key into a base-2 score.
  float empty_lse;
  bool causal;
  bool batch_invariant;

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

  [[nodiscard]] TEGULA_HOST_DEVICE Request request(int index) const {
    const int length = lengths[index];
    const Pages::Span span = pages.span(index);
    const int first = ragged() ? query_start(index) : 0;
    const int count = ragged() ? larger(query_start(index + 1) - first, 0) : queries;
    const bool broken = length < 0 || length > max_length || length > int64_t{span.count} * pages.size ||
                        (mask && count > mask_columns);
    return {index, first, count, span.first, broken ? 0 : length, broken};
  }

  /// The page that holds a key below the request's length, or `no_page`. The key is its token `key % pages.size`.
  [[nodiscard]] TEGULA_HOST_DEVICE int page_of(const Request& request, int key) const {
    return pages.page(request.index, request.first_entry + pages.by_size.quotient(key));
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

  /// Writes a row's lse, and returns its normalizer. `query` is on the query axis.
  TEGULA_HOST_DEVICE float finish_row(const Softmax& softmax, int request, int query, int head) const {
    if (lse) *lse.at<float>(request, query, head) = softmax.log_sum(empty_lse);
    return softmax.normalizer(sink(head));
  }
};

extern const Kernel<Problem> decode_sm90;
extern const Kernel<Problem> decode_gpu;

}  // namespace tegula::mla
