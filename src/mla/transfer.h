// Tokens on their way into or out of a cache, and the rule for their scales. All devices write the same bytes.
#pragma once

#include "tegula/math/cache_formats.h"
#include "tegula/math/divider.h"
#include "tegula/math/integer.h"
#include "tegula/math/scaling.h"

#include "runtime/operation.h"
#include "runtime/view.h"

namespace tegula::mla {

constexpr int run_columns = 16;  ///< That a GPU thread moves.

struct Transfer {
  int tokens;
  int kv_heads;
  int width;

  /// [token, KV head, column], in one floating-point type. `rope` has the columns from `split` on.
  View<3> latent;
  View<3> rope;
  int split;

  /// [page, token, KV head, column]. Likewise, though only a uniform format can be split.
  View<4> cache;
  View<4> cache_rope;
  int cache_split;

  View<1> slots;
  int slot_count;
  Divider by_page_size;
  const float* scale;  ///< Optional.
  CacheFormat format;
  bool aligned;  ///< Every run is whole, lies in one tensor on each side, and is 16-byte aligned there.
  bool gathers = false;

  [[nodiscard]] TEGULA_HOST_DEVICE bool in_pool(int64_t slot) const { return slot >= 0 && slot < slot_count; }
  [[nodiscard]] TEGULA_HOST_DEVICE float tensor_scale() const { return scale != nullptr ? *scale : 1; }

  /// Converts to false for a slot outside the pool.
  template <class Format>
  [[nodiscard]] TEGULA_HOST_DEVICE cache::Row row_of(int token, int kv_head) const {
    const int64_t slot = slots.load_integer(token);
    if (!in_pool(slot)) return {};
    const Divider::Result place = by_page_size.divide(static_cast<int>(slot));
    const auto start = [&](const View<4>& view) {
      return static_cast<std::byte*>(view.data) +
             view.offset(place.quotient, place.remainder, kv_head) * Format::stride_bytes;
    };
    std::byte* codes = start(cache);
    if constexpr (Format::scaled) {
      return {codes, codes + Format::rope_offset, codes + Format::to_scales(place.remainder, by_page_size.divisor())};
    } else {
      return {codes, start(cache_rope)};
    }
  }
};

/// A value's rank is its bits, turned so that the sign is lowest. Ranks are ordered by magnitude, with NaN on top, and
/// the negative of two equal magnitudes wins. `Bits` is a word, or a vector of them.
template <class Bits>
TEGULA_HOST_DEVICE Bits rank_of(Bits bits) {
  return bits << 1 | bits >> 31;  // NOLINT(modernize-use-std-bit): see count_bits.
}

/// `rank` is a group's top one. The scale takes its extreme value to the largest code. Four bits have too few codes to
/// leave -8 unused, so there the extreme goes to -8 whatever its sign.
template <class Format>
TEGULA_HOST_DEVICE Format::Scale choose_scale(uint32_t rank) {
  using Code = Format::Code;
  constexpr bool by_sign = std::same_as<Code, i4>;
  const auto magnitude = static_cast<int32_t>(rank >> 1);
  const float scale = wanted_scale(magnitude, by_sign ? Code::max + 1 : Code::max);
  return from_float<typename Format::Scale>(magnitude == 0 ? 0 : by_sign && (rank & 1) == 0 ? -scale : scale);
}

/// The neighbouring runs that share a scale.
template <class Format>
constexpr int group_runs = [] {
  if constexpr (Format::scaled) {
    return Format::group / run_columns;
  } else {
    return 1;
  }
}();

/// Calls `body.operator()<Format>()` with the traits of the cache.
template <class Body>
void with_format_of(const Transfer& transfer, Body body) {
  if (transfer.cache.dtype == DType::f16) return body.template operator()<cache::Uniform<f16>>();
  with_cache_format(transfer.format, body);
}

extern const Kernel<Transfer> write_gpu;
extern const Kernel<Transfer> gather_gpu;

}  // namespace tegula::mla
