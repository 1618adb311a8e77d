// Tokens on their way into or out of a cache. Every device moves them in runs of 16 columns with the steps here, so all
// write the same bytes.
#pragma once

#include <array>

#include "tegula/math/cache_formats.h"
#include "tegula/math/divider.h"
#include "tegula/math/integer.h"
#include "tegula/math/scaling.h"

#include "runtime/operation.h"
#include "runtime/view.h"

namespace tegula::mla {

constexpr int run_columns = 16;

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

using Run = std::array<float, run_columns>;

/// A run in a number format, as it lies in memory.
template <class T>
using Words = std::array<uint32_t, run_columns * width_of<T> / 32>;

/// Converts two values at a time, as a GPU does.
struct ByPairs {
  template <class T, class Value>
  TEGULA_HOST_DEVICE static Words<T> encode(Value value) {
    Words<T> words{};
    TEGULA_UNROLL
    for (int i = 0; i < run_columns; i += 2) {
      words[i * width_of<T> / 32] |= pack<T>(value(i), value(i + 1)) << (i * width_of<T> % 32);
    }
    return words;
  }

  template <class T>
  TEGULA_HOST_DEVICE static Run decode(const Words<T>& words, float scale = 1) {
    Run run;
    TEGULA_UNROLL
    for (int i = 0; i < run_columns; i += 2) {
      const FloatPair pair = unpack<T>(words[i * width_of<T> / 32] >> (i * width_of<T> % 32));
      run[i] = pair.first * scale;
      run[i + 1] = pair.second * scale;
    }
    return run;
  }
};

/// The bits of a run's extreme value, turned so that the sign is lowest. Such ranks are ordered by magnitude, with NaN
/// on top, and the negative of two equal magnitudes wins.
TEGULA_HOST_DEVICE uint32_t top_rank(const Run& run) {
  uint32_t top = 0;
  TEGULA_UNROLL
  for (const float value : run) {
    const auto bits = std::bit_cast<uint32_t>(value);
    top = larger(top, bits << 1 | bits >> 31);  // NOLINT(modernize-use-std-bit): see count_bits.
  }
  return top;
}

/// The scale takes a group's extreme value to the largest code. Four bits have too few codes to leave -8 unused, so
/// there the extreme goes to -8 whatever its sign.
template <class Format>
TEGULA_HOST_DEVICE Format::Scale choose_scale(uint32_t rank) {
  using Code = Format::Code;
  constexpr bool by_sign = std::same_as<Code, i4>;
  const auto magnitude = static_cast<int32_t>(rank >> 1);
  const float scale = wanted_scale(magnitude, by_sign ? Code::max + 1 : Code::max);
  return from_float<typename Format::Scale>(magnitude == 0 ? 0 : by_sign && (rank & 1) == 0 ? -scale : scale);
}

/// One run of one row. `Memory` has `load<T>(address)` and `store(address, value)` for aligned values, and
/// converts runs as `ByPairs` does.
template <class Format, class Memory>
struct RunMover {
  using Code = Format::Code;

  const Transfer& transfer;
  int token;
  int kv_head;
  int first;  ///< Column.

  [[nodiscard]] TEGULA_HOST_DEVICE Run load_values() const {
    if (transfer.aligned) {
      if (transfer.latent.dtype == DType::f32) return Memory::template load<Run>(values());
      const auto words = Memory::template load<Words<bf16>>(values());
      if (transfer.latent.dtype == DType::f16) return Memory::template decode<f16>(words);
      return Memory::template decode<bf16>(words);
    }
    Run run{};
    for_each_value([&](int i, const View<3>& view, int column) { run[i] = view.load(token, kv_head, column); });
    return run;
  }

  TEGULA_HOST_DEVICE void store_values(const Run& run) const {
    if (transfer.aligned) {
      if (transfer.latent.dtype == DType::f32) return Memory::store(values(), run);
      const auto value = [&](int i) { return run[i]; };
      if (transfer.latent.dtype == DType::f16) return Memory::store(values(), Memory::template encode<f16>(value));
      return Memory::store(values(), Memory::template encode<bf16>(value));
    }
    for_each_value([&](int i, const View<3>& view, int column) { view.store(run[i], token, kv_head, column); });
  }

  /// `rank` is the top rank of the run's group.
  TEGULA_HOST_DEVICE void encode(const cache::Row& row, const Run& run, uint32_t rank) const
    requires(Format::scaled)
  {
    if (first >= Format::coded_columns) {
      Memory::store(rope_of(row), Memory::template encode<bf16>([&](int i) { return run[i]; }));
      return;
    }
    using Scale = Format::Scale;
    const Scale scale = choose_scale<Format>(rank);
    const Unscale unscale(to_float(scale));
    Memory::store(codes_of(row), Memory::template encode<Code>([&](int i) { return unscale(run[i]); }));
    if (first % Format::group == 0) Memory::store(scale_of(row), scale);
    if constexpr (Format::groups * sizeof(Scale) < Format::scale_bytes) {
      if (first == 0) Memory::store(row.scales + Format::groups * sizeof(Scale), Scale{});
    }
  }

  TEGULA_HOST_DEVICE void encode(const cache::Row& row, const Run& run, uint32_t /*rank*/) const
    requires(!Format::scaled)
  {
    const Unscale unscale(tensor_scale());
    const auto value = [&](int i) {
      if constexpr (Half<Code>) return run[i];
      return magnitude_bits(run[i]) >= 0x7f800000 ? plain_nan : unscale(run[i]);  // Infinity would saturate.
    };
    if (transfer.aligned) return Memory::store(code_at(row, first), Memory::template encode<Code>(value));
    TEGULA_UNROLL
    for (int i = 0; i < run_columns; ++i) {
      if (first + i < transfer.width) Memory::store(code_at(row, first + i), from_float<Code>(value(i)));
    }
  }

  [[nodiscard]] TEGULA_HOST_DEVICE Run decode(const cache::Row& row) const {
    if constexpr (Format::scaled) {
      if (first >= Format::coded_columns)
        return Memory::template decode<bf16>(Memory::template load<Words<bf16>>(rope_of(row)));
      return Memory::template decode<Code>(Memory::template load<Words<Code>>(codes_of(row)),
                                           to_float(Memory::template load<typename Format::Scale>(scale_of(row))));
    } else {
      const float scale = tensor_scale();
      if (transfer.aligned)
        return Memory::template decode<Code>(Memory::template load<Words<Code>>(code_at(row, first)), scale);
      Run run{};
      TEGULA_UNROLL
      for (int i = 0; i < run_columns; ++i) {
        if (first + i < transfer.width) run[i] = to_float(Memory::template load<Code>(code_at(row, first + i))) * scale;
      }
      return run;
    }
  }

 private:
  [[nodiscard]] TEGULA_HOST_DEVICE float tensor_scale() const {
    return transfer.scale != nullptr ? *transfer.scale : 1;
  }

  [[nodiscard]] TEGULA_HOST_DEVICE std::byte* values() const {
    const bool in_latent = first < transfer.split;
    const View<3>& view = in_latent ? transfer.latent : transfer.rope;
    const int64_t offset = view.offset(token, kv_head) + first - (in_latent ? 0 : transfer.split);
    return static_cast<std::byte*>(view.data) + offset * (view.dtype == DType::f32 ? sizeof(float) : sizeof(bf16));
  }

  template <class Visit>
  TEGULA_HOST_DEVICE void for_each_value(Visit visit) const {
    TEGULA_UNROLL
    for (int i = 0; i < run_columns; ++i) {
      const bool in_latent = first + i < transfer.split;
      if (first + i < transfer.width) {
        visit(i, in_latent ? transfer.latent : transfer.rope, first + i - (in_latent ? 0 : transfer.split));
      }
    }
  }

  [[nodiscard]] TEGULA_HOST_DEVICE std::byte* code_at(const cache::Row& row, int column) const {
    const int split = transfer.cache_split;
    return column < split ? row.codes + column * sizeof(Code) : row.rope + (column - split) * sizeof(Code);
  }
  [[nodiscard]] TEGULA_HOST_DEVICE std::byte* codes_of(const cache::Row& row) const {
    return row.codes + first * width_of<Code> / 8;
  }
  [[nodiscard]] TEGULA_HOST_DEVICE std::byte* rope_of(const cache::Row& row) const {
    return row.rope + (first - Format::coded_columns) * sizeof(bf16);
  }
  [[nodiscard]] TEGULA_HOST_DEVICE std::byte* scale_of(const cache::Row& row) const {
    return row.scales + first / Format::group * sizeof(typename Format::Scale);
  }
};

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
