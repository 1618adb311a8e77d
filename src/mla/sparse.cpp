#include "mla/sparse.h"

#include "mla/pool.h"

namespace tegula::mla {
namespace {

constexpr std::string_view name = "mla_decode";

struct ListNames {
  std::string_view pool;
  std::string_view indices;
  std::string_view lengths;
};

KeyList read_list(const Checker& check, const QueryAxes& axes, const ListNames& names, const Tensor& pool,
                  const Tensor& indices, const std::optional<Tensor>& lengths) {
  Argument argument = check(names.indices, indices).dtype({DType::i32}).contiguous_last_axis();
  axes.expect(argument, Axis{"topk"});
  const View<3> view = axes.view<3>(indices);
  if (lengths) {
    const Axis axis = axes.one_axis ? Axis{"tokens", axes.queries} : Axis{"batch", axes.batch};
    check(names.lengths, *lengths).dtype({DType::i32}).shape({axis}).contiguous_last_axis();
  }
  const Argument pool_argument(name, names.pool, pool);
  return {.indices = view.at<int>(),
          .lengths = lengths ? static_cast<const int*>(lengths->data) : nullptr,
          .strides = {view.strides[0], view.strides[1]},
          .topk = counted(argument, "indices for a query", size_from_end(indices, 0), Problem::max_length / 2),
          .slots = counted(pool_argument, "slots", pool.shape[0] * pool.shape[1], INT32_MAX),
          .by_page_size = Divider(std::max(counted(pool_argument, "tokens in a page", pool.shape[1], INT32_MAX), 1))};
}

}  // namespace

void check_kind(const MlaDecode& call) {
  using Given = std::pair<std::string_view, bool>;
  if (call.indices) {
    for (const auto& [argument, given] :
         {Given{"lengths", call.lengths.rank > 0}, Given{"page_table", call.page_table.has_value()},
          Given{"page_starts", call.page_starts.has_value()}, Given{"query_starts", call.query_starts.has_value()},
          Given{"causal", call.causal}, Given{"mask", call.mask.has_value()},
          Given{"schedule", call.schedule.has_value()}}) {
      if (given) refuse(name, argument, " must be left out when indices list the keys, found it given");
    }
  } else {
    for (const auto& [argument, given] :
         {Given{"topk_length", call.topk_length.has_value()}, Given{"extra_cache", call.extra_cache.has_value()}}) {
      if (given) refuse(name, argument, " must come with indices, found none");
    }
  }
  if (call.extra_cache && !call.extra_indices) refuse(name, "extra_cache must come with extra_indices, found none");
  if (!call.extra_cache && (call.extra_indices || call.extra_topk_length)) {
    refuse(name, call.extra_indices ? "extra_indices" : "extra_topk_length", " must come with extra_cache, found none");
  }
  if (call.extra_cache && call.cache_rope) refuse(name, "cache_rope must be left out with extra_cache, found both");
}

void read_lists(const MlaDecode& call, const Checker& check, const QueryAxes& axes, Problem& problem) {
  if (!call.indices) return;
  problem.lists[0] =
      read_list(check, axes, {"cache", "indices", "topk_length"}, call.cache, *call.indices, call.topk_length);
  if (!call.extra_cache || !call.extra_indices) return;
  const Axis width{"width", int64_t{problem.value_width} + problem.rope_width};
  problem.extra =
      read_pool(check("extra_cache", *call.extra_cache), *call.extra_cache,
                {call.format, call.out.dtype, {"pages"}, {"page_size"}, {"kv_heads", problem.kv_heads}, width});
  check("out", call.out).apart_from("extra_cache", *call.extra_cache);
  problem.lists[1] = read_list(check, axes, {"extra_cache", "extra_indices", "extra_topk_length"}, *call.extra_cache,
                               *call.extra_indices, call.extra_topk_length);
}

}  // namespace tegula::mla
