#include "tegula/mla.h"

#include <algorithm>
#include <string>
#include <vector>

#include <tvm/ffi/container/array.h>

#include "bindings/call.h"
#include "bindings/kept_workspace.h"
#include "mla/pool.h"
#include "runtime/check.h"

namespace tegula::bindings {
namespace {

using ffi::AnyView;

CacheFormat format_named(std::string_view operation, const ffi::String& format) {
  const std::string_view name(format.data(), format.size());
  const auto* found = std::ranges::find(cache_format_names, name);
  if (found == cache_format_names.end()) {
    std::string names;
    for (const std::string_view known : cache_format_names) names.append(names.empty() ? "" : ", ").append(known);
    refuse(operation, "format must be one of ", names, ", found '", name, "'");
  }
  return static_cast<CacheFormat>(found - cache_format_names.begin());
}

// What a decode does about a workspace that it was not given.
enum class Scratch : uint8_t {
  kept,
  fresh,
  measured,  ///< Nothing runs, and the result is its size.
};

// With `heads_first`, lse is [batch, heads, queries].
int64_t mla_decode(AnyView q, AnyView cache, AnyView lengths, AnyView out, AnyView lse, AnyView page_table,
                   AnyView page_starts, AnyView query_starts, AnyView q_rope, AnyView cache_rope, bool causal,
                   AnyView mask, AnyView sinks, ffi::Optional<double> scale, double empty_lse, AnyView schedule,
                   bool batch_invariant, const ffi::String& format, AnyView cache_scale, AnyView q_scale,
                   AnyView indices, AnyView topk_length, AnyView extra_cache, AnyView extra_indices,
                   AnyView extra_topk_length, AnyView max_scores, AnyView workspace, ffi::Optional<ffi::String> kernel,
                   bool heads_first, Scratch scratch) {
  Call call("mla_decode", std::move(kernel));
  MlaDecode decode{
      .q = call.tensor("q", q),
      .cache = call.tensor("cache", cache),
      .lengths = lengths == nullptr && indices != nullptr ? Tensor() : call.tensor("lengths", lengths),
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
      .format = format_named("mla_decode", format),
      .cache_scale = call.optional("cache_scale", cache_scale),
      .q_scale = call.optional("q_scale", q_scale),
      .indices = call.optional("indices", indices),
      .topk_length = call.optional("topk_length", topk_length),
      .extra_cache = call.optional("extra_cache", extra_cache),
      .extra_indices = call.optional("extra_indices", extra_indices),
      .extra_topk_length = call.optional("extra_topk_length", extra_topk_length),
      .max_scores = call.optional("max_scores", max_scores),
  };
  if (heads_first && decode.lse && decode.lse->rank == 3) {
    std::swap(decode.lse->shape[1], decode.lse->shape[2]);
    std::swap(decode.lse->strides[1], decode.lse->strides[2]);
  }
  if (scratch == Scratch::measured) return static_cast<int64_t>(mla_decode_workspace(decode, call.kernel()));

  Context context = call.context(decode.q.device);
  if (const std::optional<Tensor> given = call.optional("workspace", workspace)) {
    context.allocate = nullptr;
    Checker("mla_decode", "q", decode.q)("workspace", *given).contiguous().apart_from("out", decode.out);
    context.workspace = {static_cast<std::byte*>(given->data),
                         static_cast<size_t>(given->elements() * size_of(given->dtype))};
  }
  const Context fresh = context;
  if (workspace == nullptr && scratch == Scratch::kept) {
    context.allocate = [&fresh, device = decode.q.device](size_t bytes) {
      const std::span<std::byte> kept = KeptWorkspace::take(device, fresh.stream, bytes);
      return kept.empty() ? fresh.allocate(bytes) : kept;
    };
  }
  tegula::mla_decode(decode, context);
  return 0;
}

// Writes the tokens to the cache, or with `gather` reads them from it.
void mla_transfer(AnyView cache, AnyView slots, AnyView latent, AnyView rope, const ffi::String& format,
                  AnyView cache_scale, AnyView cache_rope, bool gather, ffi::Optional<ffi::String> kernel) {
  const std::string_view operation = gather ? "mla_gather" : "mla_write";
  Call call(operation, std::move(kernel));
  const MlaTokens tokens{.cache = call.tensor("cache", cache),
                         .slots = call.tensor("slots", slots),
                         .latent = call.tensor("latent", latent),
                         .rope = call.optional("rope", rope),
                         .format = format_named(operation, format),
                         .cache_scale = call.optional("cache_scale", cache_scale),
                         .cache_rope = call.optional("cache_rope", cache_rope)};
  (gather ? mla_gather : mla_write)(tokens, call.context(tokens.cache.device));
}

// Each format's name, width, value width and bytes a token. The numbers are 0 if it takes any width.
ffi::Array<ffi::Array<ffi::Any>> mla_formats() {
  ffi::Array<ffi::Array<ffi::Any>> formats;
  for (const std::string_view name : cache_format_names) {
    const mla::FormatFacts facts = mla::facts_of(static_cast<CacheFormat>(formats.size()));
    formats.push_back({ffi::String(name.data(), name.size()), facts.width, facts.value_width, facts.token_bytes});
  }
  return formats;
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
TEGULA_EXPORT(mla_transfer);
TEGULA_EXPORT(mla_formats);
TEGULA_EXPORT(mla_schedule);
TEGULA_EXPORT(merge_attention);

}  // namespace tegula::bindings
