// How a GPU thread moves a run of columns into or out of a cache.
#pragma once

#include <array>

#include "tegula/tile/tile.h"

#include "mla/transfer.h"

namespace tegula::mla {

using Run = std::array<float, run_columns>;

/// A run in a number format, as it lies in memory.
template <class T>
using Words = std::array<uint32_t, run_columns * width_of<T> / 32>;

template <class T, class Value>
TEGULA_DEVICE Words<T> encode_run(Value value) {
  Words<T> words{};
  TEGULA_UNROLL
  for (int i = 0; i < run_columns; i += 2) {
    words[i * width_of<T> / 32] |= pack<T>(value(i), value(i + 1)) << (i * width_of<T> % 32);
  }
  return words;
}

template <class T>
TEGULA_DEVICE Run decode_run(const Words<T>& words, float scale = 1) {
  Run run;
  TEGULA_UNROLL
  for (int i = 0; i < run_columns; i += 2) {
    const FloatPair pair = unpack<T>(words[i * width_of<T> / 32] >> (i * width_of<T> % 32));
    run[i] = pair.first * scale;
    run[i + 1] = pair.second * scale;
  }
  return run;
}

TEGULA_DEVICE uint32_t top_rank(const Run& run) {
  uint32_t top = 0;
  TEGULA_UNROLL
  for (const float value : run) top = larger(top, rank_of(std::bit_cast<uint32_t>(value)));
  return top;
}

template <class T>
TEGULA_DEVICE T load_as(const std::byte* source) {
  if constexpr (sizeof(T) < 4) {
    return tile::load_global(reinterpret_cast<const T*>(source));
  } else {
    return std::bit_cast<T>(tile::load_aligned<sizeof(T)>(source));
  }
}

template <class T>
TEGULA_DEVICE void store_as(std::byte* target, const T& value) {
  constexpr int access = smaller<int>(sizeof(T), 16);
  using Piece = tile::Vector<uint8_t, access>;
  const auto pieces = std::bit_cast<std::array<Piece, sizeof(T) / access>>(value);
  TEGULA_UNROLL
  for (int i = 0; i < int{pieces.size()}; ++i) tile::store_global(reinterpret_cast<Piece*>(target) + i, pieces[i]);
}

/// One run of one row.
template <class Format>
struct RunMover {
  using Code = Format::Code;

  const Transfer& transfer;
  int token;
  int kv_head;
  int first;  ///< Column.

  [[nodiscard]] TEGULA_DEVICE Run load_values() const {
    if (transfer.aligned) {
      if (transfer.latent.dtype == DType::f32) return load_as<Run>(values());
      const auto words = load_as<Words<bf16>>(values());
      if (transfer.latent.dtype == DType::f16) return decode_run<f16>(words);
      return decode_run<bf16>(words);
    }
    Run run{};
    for_each_value([&](int i, const View<3>& view, int column) { run[i] = view.load(token, kv_head, column); });
    return run;
  }

  TEGULA_DEVICE void store_values(const Run& run) const {
    if (transfer.aligned) {
      if (transfer.latent.dtype == DType::f32) return store_as(values(), run);
      const auto value = [&](int i) { return run[i]; };
      if (transfer.latent.dtype == DType::f16) return store_as(values(), encode_run<f16>(value));
      return store_as(values(), encode_run<bf16>(value));
    }
    for_each_value([&](int i, const View<3>& view, int column) { view.store(run[i], token, kv_head, column); });
  }

  /// `rank` is the top rank of the run's group.
  TEGULA_DEVICE void encode(const cache::Row& row, const Run& run, uint32_t rank) const
    requires(Format::scaled)
  {
    if (first >= Format::coded_columns) {
      store_as(rope_of(row), encode_run<bf16>([&](int i) { return run[i]; }));
      return;
    }
    using Scale = Format::Scale;
    const Scale scale = choose_scale<Format>(rank);
    const Unscale unscale(to_float(scale));
    store_as(codes_of(row), encode_run<Code>([&](int i) { return unscale(run[i]); }));
    if (first % Format::group == 0) store_as(scale_of(row), scale);
    if constexpr (Format::groups * sizeof(Scale) < Format::scale_bytes) {
      if (first == 0) store_as(row.scales + Format::groups * sizeof(Scale), Scale{});
    }
  }

  TEGULA_DEVICE void encode(const cache::Row& row, const Run& run, uint32_t /*rank*/) const
    requires(!Format::scaled)
  {
    const Unscale unscale(transfer.tensor_scale());
    const auto value = [&](int i) {
      if constexpr (Half<Code>) return run[i];
      return magnitude_bits(run[i]) >= 0x7f800000 ? plain_nan : unscale(run[i]);  // Infinity would saturate.
    };
    if (transfer.aligned) return store_as(code_at(row, first), encode_run<Code>(value));
    TEGULA_UNROLL
    for (int i = 0; i < run_columns; ++i) {
      if (first + i < transfer.width) store_as(code_at(row, first + i), from_float<Code>(value(i)));
    }
  }

  [[nodiscard]] TEGULA_DEVICE Run decode(const cache::Row& row) const {
    if constexpr (Format::scaled) {
      if (first >= Format::coded_columns) return decode_run<bf16>(load_as<Words<bf16>>(rope_of(row)));
      return decode_run<Code>(load_as<Words<Code>>(codes_of(row)),
                              to_float(load_as<typename Format::Scale>(scale_of(row))));
    } else {
      const float scale = transfer.tensor_scale();
      if (transfer.aligned) return decode_run<Code>(load_as<Words<Code>>(code_at(row, first)), scale);
      Run run{};
      TEGULA_UNROLL
      for (int i = 0; i < run_columns; ++i) {
        if (first + i < transfer.width) run[i] = to_float(load_as<Code>(code_at(row, first + i))) * scale;
      }
      return run;
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE std::byte* values() const {
    const bool in_latent = first < transfer.split;
    const View<3>& view = in_latent ? transfer.latent : transfer.rope;
    const int64_t offset = view.offset(token, kv_head) + first - (in_latent ? 0 : transfer.split);
    return static_cast<std::byte*>(view.data) + offset * (view.dtype == DType::f32 ? sizeof(float) : sizeof(bf16));
  }

  template <class Visit>
  TEGULA_DEVICE void for_each_value(Visit visit) const {
    TEGULA_UNROLL
    for (int i = 0; i < run_columns; ++i) {
      const bool in_latent = first + i < transfer.split;
      if (first + i < transfer.width) {
        visit(i, in_latent ? transfer.latent : transfer.rope, first + i - (in_latent ? 0 : transfer.split));
      }
    }
  }

  [[nodiscard]] TEGULA_DEVICE std::byte* code_at(const cache::Row& row, int column) const {
    const int split = transfer.cache_split;
    return column < split ? row.codes + column * sizeof(Code) : row.rope + (column - split) * sizeof(Code);
  }
  [[nodiscard]] TEGULA_DEVICE std::byte* codes_of(const cache::Row& row) const {
    return row.codes + first * width_of<Code> / 8;
  }
  [[nodiscard]] TEGULA_DEVICE std::byte* rope_of(const cache::Row& row) const {
    return row.rope + (first - Format::coded_columns) * sizeof(bf16);
  }
  [[nodiscard]] TEGULA_DEVICE std::byte* scale_of(const cache::Row& row) const {
    return row.scales + first / Format::group * sizeof(typename Format::Scale);
  }
};

}  // namespace tegula::mla
