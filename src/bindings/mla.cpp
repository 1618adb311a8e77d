#include "tegula/mla.h"

#include <vector>

#include <tvm/ffi/container/array.h>

#include "bindings/call.h"
#include "runtime/check.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;

// With `measure` set, nothing runs, and the result is the size of the workspace.
int64_t mla_decode(AnyView q, AnyView cache, AnyView lengths, AnyView out, AnyView lse, AnyView page_table,
                   AnyView page_starts, AnyView query_starts, AnyView q_rope, AnyView cache_rope, bool causal,
                   AnyView mask, AnyView sinks, ffi::Optional<double> scale, double empty_lse, AnyView schedule,
                   bool batch_invariant, AnyView workspace, ffi::Optional<ffi::String> kernel, bool measure) {
  Call call("mla_decode", std::move(kernel));
  const MlaDecode decode{
      .q = call.tensor("q", q),
      .cache = call.tensor("cache", cache),
      .lengths = call.tensor("lengths", lengths),
      .out = call.tensor("out", out),
      .lse = call.optional("lse", lse),
      .page_table = call.optional("page_table", page_table),
      .page_starts = call.optional("page_starts", page_starts),
      .query_starts = call.optional("query_starts", query_starts),
      .q_rope = call.optional("q_rope", q_rope),
      .cache_rope = call.optional("cache_rope", cache_rope),
      .causal = causal,
      .mask = call.optional("mask", mask),
      .sinks = call.optional("sinks", sinks),
      .scale = scale.has_value() ? std::optional(static_cast<float>(scale.value())) : std::nullopt,
      .empty_lse = static_cast<float>(empty_lse),
      .schedule = call.optional("schedule", schedule),
      .batch_invariant = batch_invariant,
  };
  if (measure) return static_cast<int64_t>(mla_decode_workspace(decode, call.kernel()));

  Context context = call.context(decode.q.device);
  if (const std::optional<Tensor> given = call.optional("workspace", workspace)) {
    context.allocate = nullptr;
    Checker("mla_decode", "q", decode.q)("workspace", *given).contiguous().apart_from("out", decode.out);
    context.workspace = {static_cast<std::byte*>(given->data),
                         static_cast<size_t>(given->elements() * size_of(given->dtype))};
  }
  tegula::mla_decode(decode, context);
  return 0;
}

void mla_schedule(AnyView lengths, AnyView page_table, int64_t page_size, AnyView page_starts, AnyView out) {
  Call call("mla_schedule", std::nullopt);
  const MlaSchedule schedule{call.tensor("lengths", lengths), call.tensor("page_table", page_table), page_size,
                             call.tensor("out", out), call.optional("page_starts", page_starts)};
  tegula::mla_schedule(schedule, call.context(schedule.lengths.device));
}

void merge_attention(ffi::Array<ffi::Any> outs, ffi::Array<ffi::Any> lses, AnyView out, AnyView lse) {
  Call call("merge_attention", std::nullopt);
  if (outs.size() != lses.size()) {
    refuse("merge_attention", "lses must have an entry for each of the ", outs.size(), " outs, found ", lses.size());
  }
  std::vector<PartialAttention> parts;
  parts.reserve(outs.size());
  for (int64_t part = 0; part < std::ssize(outs); ++part) {
    parts.push_back({call.tensor("each part's out", outs[part]), call.tensor("each part's lse", lses[part])});
  }
  const PartialAttention merged{call.tensor("out", out), call.tensor("lse", lse)};
  tegula::merge_attention(parts, merged, call.context(merged.out.device));
}

}  // namespace

TEGULA_EXPORT(mla_decode);
TEGULA_EXPORT(mla_schedule);
TEGULA_EXPORT(merge_attention);

}  // namespace tegula::bindings
