// Converts dense runs of values, in registers. There is a loop for each pair of formats.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/codes.h"
#include "layout/cpu_patch.h"
#include "layout/problem.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

constexpr int line_bytes = cpu::cache_line;

/// How far an address lies into its cache line.
inline int64_t into_line(const void* address) { return address_of(address) & (line_bytes - 1); }
inline int64_t to_next_line(const void* address) { return -address_of(address) & (line_bytes - 1); }

template <class Body>
[[gnu::always_inline]] inline void with_type(Format format, Body body) {
  if (width(format) == 32) return with_format<32>(format, body);
  if (width(format) == 16) return with_format<16>(format, body);
  return width(format) == 8 ? with_format<8>(format, body) : with_format<4>(format, body);
}

constexpr int group = 4 * cpu::lanes;  ///< Values that are converted together.
constexpr int prefetch_bytes = 2048;

template <class T>
[[gnu::always_inline]] inline void prefetch_group(const void* source, int64_t ahead) {
  for (int offset = 0; offset < cpu::bytes_of<T>(group); offset += line_bytes) {
    cpu::prefetch(address_of(source) + offset + ahead);
  }
}

/// With `streams`, the target is aligned, and whole vectors are written past the caches.
template <class Codes>
[[gnu::always_inline]] inline void store_codes(std::byte* target, const Codes& codes, bool streams) {
  constexpr size_t vector_bytes = sizeof(cpu::Words);
  if constexpr (sizeof codes >= vector_bytes) {
    const auto vectors = std::bit_cast<std::array<cpu::Words, sizeof codes / vector_bytes>>(codes);
#pragma GCC unroll 4
    for (size_t i = 0; i < vectors.size(); ++i) {
      std::byte* place = target + i * vector_bytes;
      streams ? cpu::stream(place, vectors[i]) : static_cast<void>(std::memcpy(place, &vectors[i], sizeof vectors[i]));
    }
  } else {
    std::memcpy(target, &codes, sizeof codes);
  }
}

/// The codes of a group. Unsigned integers are copied.
template <class From, class To>
[[gnu::always_inline]] inline auto convert_group(const std::byte* source) {
  if constexpr (std::unsigned_integral<From>) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return std::array{cpu::load_unaligned<cpu::Words>(source + I * sizeof(cpu::Words))...};
    }(std::make_index_sequence<sizeof(From)>());
#ifdef __AVX512BF16__
  } else if constexpr (std::same_as<To, bf16> && (std::same_as<From, e4m3> || std::same_as<From, e5m2>)) {
    const auto half = [&](int i) {
      const auto bits = std::bit_cast<cpu::Shorts>(cpu::decode_words<cpu::Pair, From>(source + i * group / 2));
      return bits == 0xffff ? cpu::Shorts{} + 0x7fff : bits;
    };
    return std::array{half(0), half(1)};
#endif
  } else {
    const auto part = [&](int i) { return cpu::decode_floats<From>(source + cpu::bytes_of<From>(i * cpu::lanes)); };
    return cpu::encode<To>({part(0), part(1), part(2), part(3)});
  }
}

/// Rows of whole groups.
struct Groups {
  std::byte* target;
  const std::byte* source;
  int64_t count;  ///< In a row.
  bool prefetches = false;
  bool streams = false;  ///< Moves each row back to the start of its cache line, and writes it past the caches.
  int rows = 1;
  int64_t target_stride = 0;
  int64_t source_stride = 0;
};

template <class From, class To>
[[gnu::flatten]] void convert_groups(const Groups& groups) {
  const Groups all = groups;
  for (int row = 0; row < all.rows; ++row) {
    std::byte* target = all.target + row * all.target_stride;
    const size_t early = all.streams ? into_line(target) : 0;
    const std::byte* source = all.source + row * all.source_stride - early * width_of<From> / width_of<To>;
    target -= early;
    for (int64_t i = 0; i < all.count; ++i, source += cpu::bytes_of<From>(group), target += cpu::bytes_of<To>(group)) {
      if (all.prefetches) prefetch_group<From>(source, prefetch_bytes);
      store_codes(target, convert_group<From, To>(source), all.streams);
    }
  }
}

class Converter {
 public:
  /// A 4-bit format converts only to and from float32.
  Converter(Format from, Format to) : from_width_(width(from)), to_width_(width(to)) { choose(from, to); }

  explicit Converter(const Copy& copy) : from_width_(8 * copy.from_size), to_width_(8 * copy.to_size) {
    if (copy.from != copy.to) {
      choose(copy.from, copy.to);
    } else {
      with_size(copy.to_size, [&]<int Size>() { convert_ = convert_groups<Unsigned<Size>, Unsigned<Size>>; });
    }
  }

  void operator()(const Groups& groups) const { convert_(groups); }

  /// Any number of values. With `prefetches`, memory further on is read soon. With `streams`, whole cache lines are
  /// written past the caches.
  void operator()(std::byte* target, const std::byte* source, int64_t count, bool prefetches, bool streams) const {
    const auto convert_part = [&](int64_t first, int64_t end, bool is_streamed) {
      const int64_t rest = end - (end - first) % group;
      if (rest > first) {
        convert_({target + first * to_width_ / 8, source + first * from_width_ / 8, (rest - first) / group, prefetches,
                  is_streamed});
      }
      if (rest == end) return;
      std::byte padded[group * sizeof(float)] = {};
      std::byte codes[group * sizeof(float)];
      std::memcpy(padded, source + rest * from_width_ / 8, (end - rest) * from_width_ / 8);
      convert_({codes, padded, 1});
      std::memcpy(target + rest * to_width_ / 8, codes, (end - rest) * to_width_ / 8);
    };
    const int64_t head = streams ? std::min<int64_t>(count, static_cast<int>(to_next_line(target)) * 8 / to_width_) : 0;
    if (head > 0) convert_part(0, head, false);
    convert_part(head, count, streams);
  }

 private:
  void choose(Format from, Format to) {
    with_type(from, [&]<class From>(From /*type*/) {
      with_type(to, [&]<class To>(To /*type*/) {
        constexpr bool has_float = std::same_as<From, float> || std::same_as<To, float>;
        if constexpr (has_float || (width_of<From> > 4 && width_of<To> > 4 && !std::same_as<From, To>)) {
          convert_ = convert_groups<From, To>;
        }
      });
    });
  }

  int from_width_;
  int to_width_;
  void (*convert_)(const Groups&) = nullptr;
};

/// A `memcpy` that writes whole cache lines past the caches.
[[gnu::always_inline]] inline void stream_bytes(std::byte* target, const std::byte* source, int64_t count) {
  int64_t done = std::min(count, to_next_line(target));
  if (done > 0) std::memcpy(target, source, done);
  while (done + line_bytes <= count) {
    for (size_t i = 0; i < line_bytes; i += sizeof(cpu::Words), done += sizeof(cpu::Words)) {
      cpu::stream(target + done, cpu::load_unaligned<cpu::Words>(source + done));
    }
  }
  if (done < count) std::memcpy(target + done, source + done, count - done);
}

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
