// Neighbouring channels that one GPU thread works on. cpu/channels.h has the same interface for a CPU's vectors, so
// arithmetic that is written on it serves both.
#pragma once

#include <bit>

#include "tegula/math/exponential.h"
#include "tegula/tile/tile.h"

#include "runtime/view.h"

namespace tegula::gpu {

/// Floats with arithmetic element by element.
template <int Count>
struct Floats {
  float values[Count];

  template <class Element>
  TEGULA_DEVICE static Floats generate(Element element) {
    Floats result;
    TEGULA_UNROLL
    for (int i = 0; i < Count; ++i) result.values[i] = element(i);
    return result;
  }

  TEGULA_DEVICE float operator[](int i) const { return values[i]; }
  TEGULA_DEVICE Floats operator+(const Floats& b) const {
    return generate([&](int i) { return values[i] + b[i]; });
  }
  TEGULA_DEVICE Floats operator-(const Floats& b) const {
    return generate([&](int i) { return values[i] - b[i]; });
  }
  TEGULA_DEVICE Floats operator*(const Floats& b) const {
    return generate([&](int i) { return values[i] * b[i]; });
  }
  TEGULA_DEVICE Floats operator*(float b) const {
    return generate([&](int i) { return values[i] * b; });
  }
};

/// 16 bytes of T along the last axis of tensors with that `alignment`; or, if T is void, one element of any type and
/// strides. Functions take the indices of the other axes.
template <class T, int Alignment = 16>
struct Channels {
  static constexpr int alignment = Alignment;
  static constexpr bool is_wide = !std::is_void_v<T>;
  static constexpr int width = !is_wide ? 1 : Half<T> ? 8 : 4;
  using Values = Floats<width>;
  using Words = tile::Vector<uint32_t, is_wide ? 4 : 1>;

  /// Aligned words that hold the channels. Where the first channel lies in the middle of one, the two ends hold just a
  /// channel each, in their lower halves.
  struct Straddling {
    static constexpr uint32_t unused = 1 << 16;  ///< In the last word, if four hold everything.

    uint32_t words[5];
  };
  using Raw = std::conditional_t<Alignment == 2, Straddling, Words>;

  int first;

  /// A thread waits only at `widen`, so it can have several loads in flight.
  template <tile::Reuse Reuse = tile::Reuse::normal, int Rank, class... Index>
  [[nodiscard]] TEGULA_DEVICE Raw fetch(const View<Rank>& view, Index... index) const {
    if constexpr (Alignment == 2) {
      return load_straddling(reinterpret_cast<const uint16_t*>(view.template at<T>(index...) + first));
    } else if constexpr (Alignment == 4) {
      const auto* words = reinterpret_cast<const uint32_t*>(view.template at<T>(index...) + first);
      return {{tile::load_global(words), tile::load_global(words + 1), tile::load_global(words + 2),
               tile::load_global(words + 3)}};
    } else if constexpr (is_wide) {
      return tile::load_global(reinterpret_cast<const Raw*>(view.template at<T>(index...) + first), Reuse);
    } else {
      return std::bit_cast<Raw>(view.load(index..., first));
    }
  }

  /// Only the first `count` channels, fewer than `width`, and zeros for the others.
  template <int Rank, class... Index>
  [[nodiscard]] TEGULA_DEVICE Raw fetch_first(int count, const View<Rank>& view, Index... index) const {
    using Bits = std::conditional_t<Half<T>, uint16_t, uint32_t>;
    const auto* source = reinterpret_cast<const Bits*>(view.template at<T>(index...) + first);
    const auto word = [&](int i) -> uint32_t {
      const auto bits = [&](int k) -> uint32_t { return k < count ? tile::load_global(source + k) : 0; };
      return Half<T> ? bits(2 * i) | bits(2 * i + 1) << 16 : bits(i);
    };
    if constexpr (Alignment == 2) {
      return {{word(0), word(1), word(2), word(3), Straddling::unused}};
    } else {
      return {{word(0), word(1), word(2), word(3)}};
    }
  }

  template <int Rank, class... Index>
  TEGULA_DEVICE void prefetch(const View<Rank>& view, Index... index) const {
    if constexpr (is_wide) tile::prefetch_global(view.template at<T>(index...) + first);
  }

  /// For a tensor of any float type, whose channels are `stride` elements apart.
  template <int Rank>
  TEGULA_DEVICE void prefetch_parameter(const View<Rank>& view, int stride = 1) const {
    const int size = view.dtype == DType::f32 ? 4 : 2;
    if (is_wide && view) tile::prefetch_global(view.template at<std::byte>() + first * stride * size);
  }

  TEGULA_DEVICE static Values widen(const Straddling& raw) {
    const bool is_shifted = raw.words[4] != Straddling::unused;
    Words words;
    TEGULA_UNROLL
    for (int i = 0; i < 4; ++i) {
      words[i] = tile::permute_bytes(raw.words[i], raw.words[i + 1], !is_shifted ? 0x3210 : i == 0 ? 0x5410 : 0x5432);
    }
    return widen(words);
  }

  TEGULA_DEVICE static Values widen(const Words& raw) {
    return Values::generate([&](int i) {
      if constexpr (Half<T>) {
        return i % 2 == 0 ? unpack<T>(raw[i / 2]).first : unpack<T>(raw[i / 2]).second;
      } else {
        return std::bit_cast<float>(raw[i]);
      }
    });
  }

  TEGULA_DEVICE static Words narrow(const Values& values)
    requires is_wide
  {
    Words raw;
    TEGULA_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (Half<T>) {
        raw[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      } else {
        raw[i] = std::bit_cast<uint32_t>(values[i]);
      }
    }
    return raw;
  }

  template <int Rank, class... Index>
  TEGULA_DEVICE void store(const View<Rank>& view, const Values& values, Index... index) const {
    if constexpr (Alignment == 2) {
      store_straddling(reinterpret_cast<uint16_t*>(view.template at<T>(index...) + first), narrow(values));
    } else if constexpr (Alignment == 4) {
      store_words(reinterpret_cast<uint32_t*>(view.template at<T>(index...) + first), narrow(values));
    } else if constexpr (is_wide) {
      tile::store_global(reinterpret_cast<Raw*>(view.template at<T>(index...) + first), narrow(values));
    } else {
      view.store(values[0], index..., first);
    }
  }

  template <int Rank, class... Index>
  TEGULA_DEVICE void store_first(int count, const View<Rank>& view, const Values& values, Index... index) const {
    TEGULA_UNROLL
    for (int i = 0; i < width - 1; ++i) {
      if (i < count) tile::store_global(view.template at<T>(index...) + first + i, from_float<T>(values[i]));
    }
  }

  /// An aligned vector of channels in T or float32. One that was not given is zeros.
  [[nodiscard]] TEGULA_DEVICE Values parameter(const View<1>& view) const {
    if (!view) return {};
    if (Half<T> && view.dtype == DType::f32) return load_floats(view.at<float>());
    return widen(Channels<T>{first}.fetch(view));
  }

  /// These two take a dense, aligned row of all channels.
  [[nodiscard]] TEGULA_DEVICE Values load_floats(const float* row) const {
    Run runs[width / run];
    TEGULA_UNROLL
    for (int i = 0; i < width / run; ++i) runs[i] = tile::load_global(reinterpret_cast<const Run*>(row + first) + i);
    return Values::generate([&](int i) { return runs[i / run][i % run]; });
  }

  TEGULA_DEVICE void store_floats(float* row, const Values& values) const {
    TEGULA_UNROLL
    for (int i = 0; i < width / run; ++i) {
      Run part;
      TEGULA_UNROLL
      for (int j = 0; j < run; ++j) part[j] = values[i * run + j];
      tile::store_global(reinterpret_cast<Run*>(row + first) + i, part);
    }
  }

  /// From a tensor of any type, in which channel c is element `offset + c * stride`.
  template <int Rank>
  [[nodiscard]] TEGULA_DEVICE Values gather(const View<Rank>& view, int64_t offset, int64_t stride) const {
    const int64_t start = offset + first * stride;
    if (view.dtype == DType::f32) {
      return Values::generate([&](int i) { return view.template at<float>()[start + i * stride]; });
    }
    return Values::generate([&](int i) { return view.widen(view.template at<uint16_t>()[start + i * stride]); });
  }

  TEGULA_DEVICE static Values sigmoid(const Values& x) {
    return Values::generate([&](int i) { return tegula::sigmoid(x[i]); });
  }

  TEGULA_DEVICE static float total(const Values& values) {
    float sum = values[0];
    TEGULA_UNROLL
    for (int i = 1; i < width; ++i) sum += values[i];
    return sum;
  }

 private:
  static constexpr int run = is_wide ? 4 : 1;
  using Run = tile::Vector<float, run>;

  TEGULA_DEVICE static Straddling load_straddling(const uint16_t* source) {
    const auto shift = static_cast<int>(reinterpret_cast<uintptr_t>(source) / 2 % 2);
    const auto* words = reinterpret_cast<const uint32_t*>(source - shift);
    Straddling raw{{0, tile::load_global(words + 1), tile::load_global(words + 2), tile::load_global(words + 3),
                    Straddling::unused}};
    if (shift == 0) raw.words[0] = tile::load_global(words);
    if (shift != 0) raw.words[0] = tile::load_global(source);
    if (shift != 0) raw.words[4] = tile::load_global(source + 7);
    return raw;
  }

  TEGULA_DEVICE static void store_straddling(uint16_t* target, const Words& raw) {
    const auto shift = static_cast<int>(reinterpret_cast<uintptr_t>(target) / 2 % 2);
    auto* words = reinterpret_cast<uint32_t*>(target - shift);
    if (shift == 0) tile::store_global(words, raw[0]);
    if (shift != 0) tile::store_global(target, static_cast<uint16_t>(raw[0]));
    TEGULA_UNROLL
    for (int i = 1; i < 4; ++i) {
      tile::store_global(words + i, tile::permute_bytes(raw[i - 1], raw[i], shift == 0 ? 0x7654 : 0x5432));
    }
    if (shift != 0) tile::store_global(target + 7, static_cast<uint16_t>(raw[3] >> 16));
  }

  TEGULA_DEVICE static void store_words(uint32_t* target, const Words& raw) {
    const auto store_pair = [&](int i) {
      tile::store_global(reinterpret_cast<tile::Vector<uint32_t, 2>*>(target + i), {{raw[i], raw[i + 1]}});
    };
    if (reinterpret_cast<uintptr_t>(target) % 8 == 0) {
      store_pair(0);
      store_pair(2);
    } else {
      tile::store_global(target, raw[0]);
      store_pair(1);
      tile::store_global(target + 3, raw[3]);
    }
  }
};

/// Whether aligned accesses of `access` bytes reach a tensor's channels, which come in runs of `count`, each a multiple
/// of 16 bytes. An absent tensor fits.
template <int Rank>
bool fits(const View<Rank>& view, int count, int access = 16) {
  int64_t offsets = 0;
  for (int axis = 0; axis < Rank - 1; ++axis) offsets |= view.strides[axis];
  const auto bytes = static_cast<uintptr_t>(offsets) * size_of(view.dtype) | reinterpret_cast<uintptr_t>(view.data);
  return !view ||
         (view.strides[Rank - 1] == 1 && bytes % access == 0 && int64_t{count} * size_of(view.dtype) % 16 == 0);
}

/// What all the tensors fit: 16; 4 or 2, as the rows of a projection do if its heads are few; or 0.
int alignment(int count, const auto&... views) {
  for (const int access : {16, 4, 2}) {
    if ((fits(views, count, access) && ...)) return access;
  }
  return 0;
}

/// Calls `body.operator()<Channels<T>>()`, with the widest form of `dtype` that has a kernel for this alignment.
template <class Body>
decltype(auto) with_channels(DType dtype, int alignment, Body&& body) {
  if (alignment == 0) return body.template operator()<Channels<void>>();
  if (alignment == 4 && dtype == DType::bf16) return body.template operator()<Channels<bf16, 4>>();
  return with_float_type(dtype, [&]<class T>() {
    return alignment == 16 ? body.template operator()<Channels<T>>()
                           : body.template operator()<Channels<T, sizeof(T)>>();
  });
}

}  // namespace tegula::gpu
