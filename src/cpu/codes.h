// Decodes runs of any number format into vectors of words. The values are exactly those of `T::decode`, though a NaN
// may have other bits.
#pragma once

#include <cstddef>
#include <cstring>

#include "tegula/math/formats.h"

#include "cpu/matrix.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

template <class T>
constexpr int bytes_of(int count) {
  return ceil_div(count * width_of<T>, 8);
}

template <class V>
[[gnu::always_inline]] inline V load_unaligned(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

/// `Count` signed bytes, each in a wider integer. GCC 12 makes several steps of the portable form.
template <class T, int Count = lanes>
[[gnu::always_inline]] inline Vector<T, Count> sign_extend(const std::byte* source) {
  using Result = Vector<T, Count>;
#ifdef __AVX512F__
  if constexpr (Count == 32) return std::bit_cast<Result>(_mm512_cvtepi8_epi16(load_unaligned<__m256i>(source)));
  if constexpr (Count == 16 && sizeof(T) == 4) {
    return std::bit_cast<Result>(_mm512_maskz_cvtepi8_epi32(0xffff, load_unaligned<__m128i>(source)));
  }
  if constexpr (Count == 16 && sizeof(T) == 2)
    return std::bit_cast<Result>(_mm256_cvtepi8_epi16(load_unaligned<__m128i>(source)));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_cvtsi64_si128(load_unaligned<int64_t>(source));
  if constexpr (sizeof(T) == 4) return std::bit_cast<Result>(_mm256_cvtepi8_epi32(bytes));
  if constexpr (sizeof(T) == 2) return std::bit_cast<Result>(_mm_cvtepi8_epi16(bytes));
#endif
  return __builtin_convertvector(load_unaligned<Vector<int8_t, Count>>(source), Result);
}

/// Each 4-bit code at the top of its own word, with other bits below it.
[[gnu::always_inline]] inline Words spread_nibbles(const std::byte* source) {
  const Words first = broadcast<uint32_t>(load_unaligned<std::conditional_t<lanes == 4, uint16_t, uint32_t>>(source));
  const Words words = lanes <= 8 ? first : lane_numbers < 8 ? first : broadcast(load_unaligned<uint32_t>(source + 4));
  return words << std::bit_cast<Words>(28 - lane_numbers % 8 * 4);
}

/// The first `lanes` values.
template <class T>
[[gnu::always_inline]] inline Floats decode_floats(const std::byte* codes) {
  if constexpr (std::same_as<T, float>) {
    return load_unaligned<Floats>(codes);
  } else if constexpr (Half<T>) {
    return widen<T>(load_unaligned<Halves>(codes));
  } else if constexpr (std::same_as<T, e5m2>) {
    return widen<f16>(sign_extend<uint16_t>(codes) << 8);
  } else if constexpr (std::same_as<T, e4m3>) {
    // With its fields in float16's places, a code means 1/256 of its value.
    const Halves placed = sign_extend<uint16_t>(codes) << 7 & 0xbf80;
    return widen<f16>(placed | ((placed + 0x80) & 0x4000)) * 256.0F;
  } else if constexpr (std::same_as<T, i8>) {
    return __builtin_convertvector(sign_extend<int32_t>(codes), Floats);
  } else if constexpr (std::same_as<T, i4>) {
    return __builtin_convertvector(std::bit_cast<Integers>(spread_nibbles(codes)) >> 28, Floats);
  } else {
    const Words bits = T::width == 4 ? spread_nibbles(codes) >> 28 : sign_extend<uint32_t>(codes);
    Floats values;
    for (int i = 0; i < lanes; ++i) values[i] = T::decode(bits[i]);
    return values;
  }
}

#ifdef __AVX512BF16__
using Shorts = Vector<uint16_t, 2 * lanes>;

/// Entry i is the bf16 value of the code `Code{}(i)`, and is chosen by the low 5 bits of an index.
template <class T, class Code>
[[gnu::always_inline]] inline Shorts look_up(Shorts indices, Code /*code*/) {
  const Shorts table = []<int... I>(std::integer_sequence<int, I...>) {
    return Shorts{static_cast<uint16_t>(std::bit_cast<uint32_t>(T::decode(Code{}(I))) >> 16)...};
  }(std::make_integer_sequence<int, 2 * lanes>());
  return std::bit_cast<Shorts>(
      _mm512_permutexvar_epi16(std::bit_cast<__m512i>(indices), std::bit_cast<__m512i>(table)));
}
#endif

/// The first vector of words. Pairs hold every format exactly, but float32 and float16.
template <class Word, class T>
[[gnu::always_inline]] inline Vector<Word> decode_words(const std::byte* codes) {
#ifdef __AVX512BF16__
  if constexpr (std::same_as<Word, Pair> && std::same_as<T, bf16>) {
    return load_unaligned<Words>(codes);
  } else if constexpr (std::same_as<Word, Pair> && (std::same_as<T, e4m3> || std::same_as<T, e5m2>)) {
    // The 12 least and the 4 greatest magnitudes, which include all that are not normal numbers, come from a table.
    const Shorts bits = sign_extend<uint16_t, 2 * lanes>(codes);
    const Shorts normal = ((bits & 0x7f) << (7 - T::mantissa_bits)) + ((127 - T::bias) << 7);
    const Shorts extreme = look_up<T>(bits, [](int i) { return i < 16 ? i : i + 96; });
    return std::bit_cast<Words>((((bits + 4) & 0x70) == 0 ? extreme : normal) | (bits & 0x8000));
  } else if constexpr (std::same_as<Word, Pair> && width_of<T> == 4) {
    const Words bytes = sign_extend<uint32_t>(codes) & 0xff;
    return std::bit_cast<Words>(look_up<T>(std::bit_cast<Shorts>(bytes | bytes << 12), [](int i) { return i; }));
  }
#endif
  return word_of_panels<Word>(0, [&](int panel) { return decode_floats<T>(codes + bytes_of<T>(panel * lanes)); });
}

/// Decodes `count` values into vectors that lie `stride` apart. The last is filled with zeros.
template <class Word, class T>
[[gnu::always_inline]] inline void decode(Vector<Word>* target, const std::byte* codes, int count,
                                          ptrdiff_t stride = 1) {
  constexpr int each = lanes * values_in<Word>;
  for (; count >= each; count -= each, codes += bytes_of<T>(each), target += stride) {
    *target = decode_words<Word, T>(codes);
  }
  if (count > 0) [[unlikely]] {
    std::byte padded[bytes_of<T>(each)] = {};
    std::memcpy(padded, codes, bytes_of<T>(count));
    *target = decode_words<Word, T>(padded);
  }
}

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
