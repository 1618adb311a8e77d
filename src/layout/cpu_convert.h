// Converts dense runs of values. They pass through floats in the first cache, so there is a loop for each format rather
// than for each pair.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/codes.h"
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
[[gnu::always_inline]] inline void prefetch_group(const void* source) {
  for (int offset = 0; offset < cpu::bytes_of<T>(group); offset += line_bytes) {
    cpu::prefetch(address_of(source) + offset + prefetch_bytes);
  }
}

template <class T>
[[gnu::noinline, gnu::flatten]] void decode_groups(float* values, const std::byte* source, int64_t groups,
                                                   bool prefetches) {
  for (; groups > 0; --groups, values += group, source += cpu::bytes_of<T>(group)) {
    if (prefetches) prefetch_group<T>(source);
#pragma GCC unroll 4
    for (int i = 0; i < group; i += cpu::lanes) {
      const cpu::Floats floats = cpu::decode_floats<T>(source + cpu::bytes_of<T>(i));
      std::memcpy(values + i, &floats, sizeof floats);
    }
  }
}

template <class T>
[[gnu::noinline, gnu::flatten]] void encode_groups(std::byte* target, const float* values, int64_t groups,
                                                   bool streams) {
  for (; groups > 0; --groups, values += group, target += cpu::bytes_of<T>(group)) {
    const auto load = [&](int i) { return cpu::load_unaligned<cpu::Floats>(values + i * cpu::lanes); };
    const auto codes = cpu::encode<T>({load(0), load(1), load(2), load(3)});
    if constexpr (width_of<T> >= 8) {
      const auto vectors = std::bit_cast<std::array<cpu::Words, width_of<T> / 8>>(codes);
#pragma GCC unroll 4
      for (size_t i = 0; i < vectors.size(); ++i) {
        std::byte* place = target + i * sizeof(cpu::Words);
        streams ? cpu::stream(place, vectors[i])
                : static_cast<void>(std::memcpy(place, &vectors[i], sizeof vectors[i]));
      }
    } else {
      std::memcpy(target, &codes, sizeof codes);
    }
  }
}

/// With `prefetches`, memory further on is read soon.
inline void decode_run(Format format, float* values, const std::byte* source, int64_t count, bool prefetches) {
  with_type(format, [&]<class T>(T /*type*/) {
    const int64_t whole = count / group * group;
    decode_groups<T>(values, source, whole / group, prefetches);
    if (whole == count) return;
    std::byte codes[cpu::bytes_of<T>(group)] = {};
    float rest[group];
    std::memcpy(codes, source + whole * width_of<T> / 8, (count - whole) * width_of<T> / 8);
    decode_groups<T>(rest, codes, 1, false);
    std::copy_n(rest, count - whole, values + whole);
  });
}

/// With `streams`, whole cache lines are written past the caches.
inline void encode_run(Format format, std::byte* target, const float* values, int64_t count, bool streams) {
  with_type(format, [&]<class T>(T /*type*/) {
    const auto encode_part = [&](int64_t first, int64_t end, bool is_streamed) {
      const int64_t rest = first + (end - first) / group * group;
      if (rest > first)
        encode_groups<T>(target + first * width_of<T> / 8, values + first, (rest - first) / group, is_streamed);
      if (rest == end) return;
      float padded[group] = {};
      std::byte codes[cpu::bytes_of<T>(group)];
      std::copy(values + rest, values + end, padded);
      encode_groups<T>(codes, padded, 1, false);
      std::memcpy(target + rest * width_of<T> / 8, codes, (end - rest) * width_of<T> / 8);
    };
    const int64_t head = streams ? std::min(count, to_next_line(target) * 8 / width_of<T>) : 0;
    if (head > 0) encode_part(0, head, false);
    encode_part(head, count, streams);
  });
}

/// Values in one step of a conversion: few enough that reading and writing overlap.
constexpr int conversion_step = 512;

inline void convert_run(const Copy& copy, std::byte* target, const std::byte* source, int64_t count, bool prefetches,
                        bool streams) {
  alignas(line_bytes) float values[conversion_step];
  for (int64_t done = 0; done < count;) {
    std::byte* place = target + done * copy.to_size;
    const int64_t head = streams ? to_next_line(place) / copy.to_size : 0;
    const int64_t size = std::min<int64_t>(count - done, head > 0 ? head : conversion_step);
    const bool decodes = prefetches || copy.from != Format::f32;
    if (decodes) decode_run(copy.from, values, source + done * copy.from_size, size, prefetches);
    encode_run(copy.to, place, decodes ? values : reinterpret_cast<const float*>(source) + done, size, streams);
    done += size;
  }
}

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
