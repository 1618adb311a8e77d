// Converts dense runs of values, a group at a time and in registers. Each side switches on its format for every group,
// which a processor predicts, so there is code for each format rather than for each pair.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/codes.h"
#include "layout/problem.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

template <class Body>
[[gnu::always_inline]] inline void with_type(Format format, Body body) {
  if (width(format) == 32) return with_format<32>(format, body);
  if (width(format) == 16) return with_format<16>(format, body);
  return width(format) == 8 ? with_format<8>(format, body) : with_format<4>(format, body);
}

struct Conversion {
  Format from;
  Format to;
  bool streams = false;  ///< Whole cache lines are written past the caches.

  [[gnu::noinline, gnu::flatten]] void run(std::byte* target, const std::byte* source, int64_t count) const {
    const int from_bits = width(from);
    const int to_bits = width(to);
    const int64_t head = streams ? -address_of(target) % cpu::cache_line * 8 / to_bits : 0;
    const bool aligned = streams && (address_of(target) + head * to_bits / 8) % cpu::cache_line == 0;
    const Conversion self = *this;
    alignas(Group) std::byte spare_source[sizeof(Group)];
    alignas(Group) std::byte spare_target[sizeof(Group)];
    for (int64_t done = 0; done < count;) {
      const auto size = std::min<int64_t>(count - done, done < head ? std::min<int64_t>(head - done, group) : group);
      const std::byte* in = source + done * from_bits / 8;
      std::byte* out = target + done * to_bits / 8;
      if (size < group) [[unlikely]] {
        std::memset(spare_source, 0, sizeof spare_source);
        in = static_cast<const std::byte*>(std::memcpy(spare_source, in, size * from_bits / 8));
      }
      Group values;
      with_type(self.from, [&](auto type) { decode<decltype(type)>(values, in); });
      with_type(self.to, [&](auto type) {
        encode<decltype(type)>(size < group ? spare_target : out, values, aligned && size == group && done >= head);
      });
      if (size < group) [[unlikely]]
        std::memcpy(out, spare_target, size * to_bits / 8);
      done += size;
    }
  }

 private:
  using Group = cpu::Floats[4];
  static constexpr int group = 4 * cpu::lanes;
  static constexpr int prefetch_bytes = 2048;

  template <class T>
  static void decode(Group& values, const std::byte* source) {
    for (int offset = 0; offset < cpu::bytes_of<T>(group); offset += cpu::cache_line) {
      cpu::prefetch(address_of(source) + offset + prefetch_bytes);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) values[i] = cpu::decode_floats<T>(source + cpu::bytes_of<T>(i * cpu::lanes));
  }

  template <class T>
  static void encode(std::byte* target, const Group& values, bool streams) {
    const auto codes = cpu::encode<T>(values);
    if constexpr (sizeof codes >= sizeof(cpu::Words)) {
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
};

/// A `memcpy` that writes whole cache lines past the caches.
inline void stream_bytes(std::byte* target, const std::byte* source, size_t count) {
  const size_t head = std::min(count, -address_of(target) % cpu::cache_line);
  const size_t end = head + (count - head) / cpu::cache_line * cpu::cache_line;
  if (head > 0) std::memcpy(target, source, head);
  for (size_t i = head; i < end; i += sizeof(cpu::Words))
    cpu::stream(target + i, cpu::load_unaligned<cpu::Words>(source + i));
  if (end < count) std::memcpy(target + end, source + end, count - end);
}

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
