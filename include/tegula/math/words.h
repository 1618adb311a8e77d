// Arithmetic on whole 32-bit words: pairs of 16-bit floats, and 8- or 4-bit codes that become such pairs in the order
// that is cheapest for their format.
#pragma once

#include "tegula/math/formats.h"
#include "tegula/math/integer.h"

namespace tegula {

/// `Operation` on both halves of two words, each rounded once.
template <char Operation, Half T = f16>
TEGULA_HOST_DEVICE uint32_t combine_pairs(uint32_t a, uint32_t b) {
  static_assert(Operation == '*' || Operation == '-');
#ifdef __CUDA_ARCH__
  using Pair = std::conditional_t<std::same_as<T, f16>, __half2, __nv_bfloat162>;
  const auto x = reinterpret_cast<const Pair&>(a);
  const auto y = reinterpret_cast<const Pair&>(b);
  const Pair result = Operation == '*' ? __hmul2_rn(x, y) : __hsub2_rn(x, y);
  return reinterpret_cast<const uint32_t&>(result);
#else
  const auto [x, y] = unpack<T>(a);
  const auto [u, v] = unpack<T>(b);
  return Operation == '*' ? pack<T>(x * u, y * v) : pack<T>(x - u, y - v);
#endif
}

/// (word & mask) ^ flips. Given two constants, the compiler would spend two instructions.
TEGULA_HOST_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
#else
  return (word & mask) ^ flips;
#endif
}

/// 2^exponent, for exponents from -126 to 127.
TEGULA_HOST_DEVICE float exact_power_of_two(int exponent) {
  return std::bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

/// The same in both halves of a word of bfloat16.
TEGULA_HOST_DEVICE uint32_t power_of_two_pair(int exponent) { return static_cast<uint32_t>(exponent + 127) * 0x800080; }

/// Of a float that is not negative: -127 for 0, and 128 for infinity.
TEGULA_HOST_DEVICE int exponent_of(float value) { return (std::bit_cast<int32_t>(value) >> 23) - 127; }

/// The larger magnitudes in each half of two words of bfloat16, with any signs.
TEGULA_HOST_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return larger(a & 0x7fff0000, b & 0x7fff0000) | larger(a & 0x7fff, b & 0x7fff);
#endif
}

/// The exponent of the larger of those.
TEGULA_HOST_DEVICE int peak_exponent(uint32_t peaks) {
  return static_cast<int>(larger(peaks >> 23 & 0xff, peaks >> 7 & 0xff)) - 127;
}

template <Narrow Code>
struct CodeWord {
  static constexpr bool integers = std::same_as<Code, i8> || std::same_as<Code, i4>;
  static_assert(integers || Code::width == 8, "a word holds FP8 codes or integers");

  static constexpr int codes = 32 / Code::width;
  static constexpr int pairs = codes / 2;

  /// Which of the word's codes is the first (0) or second (1) of a pair.
  TEGULA_HOST_DEVICE static constexpr int member(int pair, int which) {
    return integers ? pair + which * pairs : 2 * pair + which;
  }

  /// Exact.
  TEGULA_HOST_DEVICE static uint32_t widen_pair(uint32_t word, int pair) {
    if constexpr (integers) {
      // A code goes where the last place of a power of two is 1: at bit 0 of 1024, or at bit 4 of 64.
      constexpr uint32_t both = 0x10001;
      const int shift = pair * Code::width % 8;
      const uint32_t base = ((shift == 0 ? 0x6400 : 0x5400) | Code::sign << shift) * both;
      const uint32_t mask = ((2 * Code::sign - 1) << shift) * both;
      return combine_pairs<'-'>(mask_and_flip(word >> (pair * Code::width - shift), mask, base), base);
    } else {
#if TEGULA_FP8_INSTRUCTIONS
      if constexpr (std::same_as<Code, e4m3>) {  // Written so, the conversion picks its half with no shift.
        uint16_t halves[2];
        asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
        return widen<f16, Code>(halves[pair]);
      }
#endif
      return widen<f16, Code>(word >> 16 * pair);
    }
  }

  /// The byte selector that joins the low (0) or high (1) halves of two words, so that each pair has a code of each.
  TEGULA_HOST_DEVICE static constexpr uint32_t zip(int half) { return (integers ? 0x5410 : 0x5140) + half * 0x2222; }
};

}  // namespace tegula
