// The fronts of mla_write and mla_gather.
#include "mla/transfer.h"

#include "tegula/mla.h"

#include "cpu/level.h"
#include "mla/pool.h"
#include "mla/rows.h"

namespace tegula {
namespace mla {
namespace {

const Operation<Transfer> writing("mla_write",
                                  {
#if TEGULA_WITH_GPU
                                      &write_gpu,
#endif
                                  },
                                  cpu::kernels<Transfer>());

const Operation<Transfer> gathering("mla_gather",
                                    {
#if TEGULA_WITH_GPU
                                        &gather_gpu,
#endif
                                    },
                                    cpu::kernels<Transfer>());

View<3> read_values(Argument argument, const Tensor& values, const Transfer& transfer) {
  argument.contiguous_last_axis();
  if (values.rank == 2 && transfer.kv_heads == 1) {
    argument.shape({{"tokens", transfer.tokens}, {"columns"}});
    return with_unit_axis<3>(values);
  }
  argument.shape({{"tokens", transfer.tokens}, {"kv_heads", transfer.kv_heads}, {"columns"}});
  return View<3>(values);
}

void read_cache(const MlaTokens& call, const Checker& check, Transfer& transfer) {
  const Tensor& cache = call.cache;
  const Argument argument = check("cache", cache);
  const DType plain = cache.dtype == DType::f16 ? DType::f16 : DType::bf16;
  transfer.cache = read_pool(argument, cache, {call.format, plain, {"pages"}, {"page_size"}, {"kv_heads"}, {"width"}});
  transfer.kv_heads = counted(argument, "KV heads", cache.shape[2]);
  transfer.slot_count = counted(argument, "slots", cache.shape[0] * cache.shape[1], INT32_MAX);
  transfer.by_page_size = Divider(std::max(counted(argument, "tokens in a page", cache.shape[1]), 1));
  const FormatFacts facts = facts_of(call.format);
  transfer.cache_split = facts.scaled ? facts.width : counted(argument, "columns", cache.shape[3]);
  transfer.width = transfer.cache_split;
  if (call.cache_rope) {
    transfer.cache_rope = read_rope_pool(check, *call.cache_rope, cache, call.format, -1);
    transfer.width = counted(argument, "columns", transfer.width + call.cache_rope->shape[3]);
  }
  transfer.scale = read_cache_scale(check, call.cache_scale, call.format);
  transfer.format = call.format;
}

template <int Rank>
int64_t address_bits(const View<Rank>& view) {
  auto bits = reinterpret_cast<intptr_t>(view.data);
  for (int axis = 0; axis < Rank - 1; ++axis) bits |= view.strides[axis] * size_of(view.dtype);
  return bits;
}

Transfer read_transfer(std::string_view name, const MlaTokens& call) {
  const Checker check(name, "cache", call.cache);
  Transfer transfer{};
  read_cache(call, check, transfer);

  const Argument slots = check("slots", call.slots).dtype({DType::i32, DType::i64}).shape({{"tokens"}});
  const int64_t row_runs = ceil_div(transfer.width, run_columns) + group_runs<cache::Int8>;
  transfer.tokens =
      counted(slots, "tokens", call.slots.shape[0], most_counted / std::max<int64_t>(transfer.kv_heads * row_runs, 1));
  transfer.slots = View<1>(call.slots);

  const Argument latent = check("latent", call.latent).dtype({DType::bf16, DType::f16, DType::f32});
  transfer.latent = read_values(latent, call.latent, transfer);
  int64_t columns = size_from_end(call.latent, 0);
  transfer.split = counted(latent, "columns", columns);
  if (call.rope) {
    transfer.rope = read_values(check("rope", *call.rope).dtype({call.latent.dtype}), *call.rope, transfer);
    columns += size_from_end(*call.rope, 0);
  }
  if (columns != transfer.width) {
    latent.refuse(call.rope ? "and rope " : "", "must have the cache's ", transfer.width, " columns, found ", columns);
  }

  int64_t bits = address_bits(transfer.latent) | address_bits(transfer.rope);
  if (!facts_of(call.format).scaled) bits |= address_bits(transfer.cache) | address_bits(transfer.cache_rope);
  transfer.aligned = bits % 16 == 0 && (transfer.width | transfer.split | transfer.cache_split) % run_columns == 0;
  return transfer;
}

// What one side of a transfer writes must be apart from all that the other side reads.
void check_written(Argument written, std::string_view first_name, const Tensor& first, std::string_view second_name,
                   const std::optional<Tensor>& second, const Tensor& slots) {
  written.writable().apart_from(first_name, first).apart_from("slots", slots);
  if (second) written.apart_from(second_name, *second);
}

}  // namespace
}  // namespace mla

void mla_write(const MlaTokens& tokens, const Context& context) {
  const mla::Transfer transfer = mla::read_transfer("mla_write", tokens);
  const auto check_pool = [&](std::string_view name, const Tensor& pool) {
    mla::check_written({"mla_write", name, pool}, "latent", tokens.latent, "rope", tokens.rope, tokens.slots);
  };
  check_pool("cache", tokens.cache);
  if (tokens.cache_rope) check_pool("cache_rope", *tokens.cache_rope);
  if (device_info(tokens.cache.device).kind == DeviceKind::cpu) {
    for (int token = 0; token < transfer.tokens; ++token) {
      const int64_t slot = transfer.slots.load_integer(token);
      if (slot < transfer.slot_count) continue;
      refuse("mla_write", "slots[", token, "] must be below the cache's ", transfer.slot_count, " slots, found ", slot);
    }
  }
  if (transfer.width > 0 && transfer.kv_heads > 0) mla::writing.run(transfer, tokens.cache.device, context);
}

void mla_gather(const MlaTokens& tokens, const Context& context) {
  mla::Transfer transfer = mla::read_transfer("mla_gather", tokens);
  transfer.gathers = true;
  const auto check_values = [&](std::string_view name, const Tensor& values) {
    mla::check_written({"mla_gather", name, values}, "cache", tokens.cache, "cache_rope", tokens.cache_rope,
                       tokens.slots);
  };
  check_values("latent", tokens.latent);
  if (tokens.rope) check_values("rope", *tokens.rope);
  if (transfer.width > 0 && transfer.kv_heads > 0) mla::gathering.run(transfer, tokens.cache.device, context);
}

}  // namespace tegula
