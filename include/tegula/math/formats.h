// The 8- and 4-bit number formats. A value holds its code in the low `width` bits of `bits`; its type says what the
// code means. Conversions give the same bits on every device. They round to nearest even, and saturate: anything past
// the range, infinity too, becomes the nearest finite value. NaN becomes the format's `nan` code, which is that of 0
// if it has none. They have no branches, so that loops over them vectorize.
#pragma once

#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>

#include "tegula/math/half.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace tegula {

/// Which codes of a small float are not finite numbers.
enum class Specials : uint8_t {
  none,
  ieee,           ///< The top exponent holds infinity and NaN.
  top_code,       ///< The largest magnitude is NaN.
  negative_zero,  ///< The code of -0 is NaN.
};

/// The NaN that conversions to float give.
constexpr float plain_nan = std::bit_cast<float>(0x7fffffffU);

template <int ExponentBits, int MantissaBits, int Bias, Specials Kind>
struct SmallFloat {
  uint8_t bits;

  static constexpr int width = 1 + ExponentBits + MantissaBits;
  static constexpr int mantissa_bits = MantissaBits;
  static constexpr int bias = Bias;
  static constexpr Specials specials = Kind;
  static constexpr uint32_t sign = 1U << (width - 1);
  static constexpr uint32_t nan = Kind == Specials::none ? 0 : Kind == Specials::negative_zero ? sign : sign - 1;
  static constexpr uint32_t max_code = sign - 1 -
                                       (Kind == Specials::ieee       ? 1U << MantissaBits
                                        : Kind == Specials::top_code ? 1
                                                                     : 0);
  static constexpr float max = std::bit_cast<float>((max_code << (23 - MantissaBits)) + ((127U - Bias) << 23));

  TEGULA_HOST_DEVICE static float decode(uint32_t code) {
    // A subnormal is read as if it had the lowest normal exponent, and then loses its leading 1.
    constexpr uint32_t lowest_normal = (128U - Bias) << 23;
    const uint32_t magnitude = code & (sign - 1);
    const uint32_t offset = magnitude < (1U << MantissaBits) ? lowest_normal : 0;
    const uint32_t placed = (magnitude << (23 - MantissaBits)) + (offset != 0 ? offset : (127U - Bias) << 23);
    auto value = std::bit_cast<uint32_t>(std::bit_cast<float>(placed) - std::bit_cast<float>(offset));
    if constexpr (Kind == Specials::ieee) value = magnitude > max_code ? 0x7f800000 : value;
    value |= (code & sign) << (32 - width);
    const bool is_nan = Kind == Specials::negative_zero ? (code & (2 * sign - 1)) == sign
                                                        : magnitude > max_code + (Kind == Specials::ieee ? 1 : 0);
    return std::bit_cast<float>(is_nan ? 0x7fffffff : value);
  }

  TEGULA_HOST_DEVICE static uint32_t encode(float value) {
#ifdef __CUDA_ARCH__
    if constexpr (ExponentBits == 2 && MantissaBits == 1 && Bias == 1) {
      // The code is the least of three lines in the magnitude, and 7. The first two steps turn NaN into +0.
      constexpr float rounder = 0x1p23F;
      const float eighth = value * 0.125F;
      const float x = __saturatef(fabsf(eighth));
      const float code =
          fminf(fminf(fmaf(x, 16, rounder), fmaf(x, 8, rounder + 2)), fminf(fmaf(x, 4, rounder + 4), rounder + 7));
      return (__float_as_uint(code) & 7) | (__float_as_uint(eighth) >> 28 & sign);
    }
#endif
    // Adding a power of two whose last place is the format's makes the adder do the rounding.
    constexpr int32_t lowest_normal = (128 - Bias) << 23;
    constexpr int dropped = 23 - MantissaBits;
    const auto magnitude = std::bit_cast<int32_t>(value) & 0x7fffffff;
    const int32_t clamped = magnitude < std::bit_cast<int32_t>(max) ? magnitude : std::bit_cast<int32_t>(max);
    const int32_t exponent = (clamped > lowest_normal ? clamped : lowest_normal) & 0x7f800000;
    const int32_t rounder = exponent + (dropped << 23);
    const auto sum = std::bit_cast<int32_t>(std::bit_cast<float>(clamped) + std::bit_cast<float>(rounder));
    const auto code = static_cast<uint32_t>(sum - rounder + ((exponent - lowest_normal) >> dropped));
    const uint32_t with_sign = code | (std::bit_cast<uint32_t>(value) >> (32 - width) & sign);
    if constexpr (Kind == Specials::negative_zero) return magnitude > 0x7f800000 ? nan : code == 0 ? 0 : with_sign;
    return magnitude > 0x7f800000 ? nan : with_sign;
  }
};

/// Two's complement.
template <int Width>
struct SmallInteger {
  uint8_t bits;

  static constexpr int width = Width;
  static constexpr uint32_t sign = 1U << (Width - 1);
  static constexpr uint32_t nan = 0;
  static constexpr float max = sign - 1;

  // Between 2^23 and 2^24, the low bits of a float are an integer.
  TEGULA_HOST_DEVICE static float decode(uint32_t code) {
    return std::bit_cast<float>((code & (2 * sign - 1)) ^ (0x4b000000 | sign)) - (0x1p23F + sign);
  }

  TEGULA_HOST_DEVICE static uint32_t encode(float value) {
#ifdef __CUDA_ARCH__
    return ::min(::max(__float2int_rn(value), -int{sign}), int{sign} - 1) & (2 * sign - 1);
#else
    const auto bits = std::bit_cast<int32_t>(value);
    const int32_t magnitude = bits & 0x7fffffff;
    const auto limit = std::bit_cast<int32_t>(bits < 0 ? -max - 1 : max);
    const int32_t clamped = magnitude > 0x7f800000 ? 0 : magnitude > (limit & 0x7fffffff) ? limit : bits;
    return std::bit_cast<uint32_t>(std::bit_cast<float>(clamped) + 0x1.8p23F) & (2 * sign - 1);
#endif
  }
};

using e4m3 = SmallFloat<4, 3, 7, Specials::top_code>;
using e5m2 = SmallFloat<5, 2, 15, Specials::ieee>;
using e4m3fnuz = SmallFloat<4, 3, 8, Specials::negative_zero>;
using e5m2fnuz = SmallFloat<5, 2, 16, Specials::negative_zero>;
using e2m1 = SmallFloat<2, 1, 1, Specials::none>;
using i8 = SmallInteger<8>;
using i4 = SmallInteger<4>;

/// A scale of 2^(bits - 127), or NaN for 255. It rounds up, so that what it scales cannot overflow. The sign is
/// ignored, and anything above 2^127 becomes NaN.
struct e8m0 {
  uint8_t bits;

  static constexpr int width = 8;
  static constexpr uint32_t nan = 0xff;
  static constexpr float max = 0x1p127F;

  TEGULA_HOST_DEVICE static float decode(uint32_t code) {
    const uint32_t exponent = code & 0xff;
    return std::bit_cast<float>(exponent == nan ? 0x7fffffff : exponent == 0 ? 0x400000 : exponent << 23);
  }

  TEGULA_HOST_DEVICE static uint32_t encode(float value) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
    return magnitude <= 0x400000 ? 0 : magnitude > 0x7f000000 ? nan : (magnitude + 0x7fffff) >> 23;
  }
};

template <class T>
concept Narrow = requires(float value) { T::decode(T::encode(value)); };

/// The bits that one element takes in memory. Two 4-bit elements share a byte, the first in its low half.
template <class T>
constexpr int width_of = 8 * sizeof(T);
template <Narrow T>
constexpr int width_of<T> = T::width;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define TEGULA_FP8_INSTRUCTIONS 1
#else
#define TEGULA_FP8_INSTRUCTIONS 0
#endif

/// The two values whose codes are the low `2 * width` bits of `codes`, the first lowest. Higher bits are ignored.
template <Narrow T>
TEGULA_HOST_DEVICE FloatPair unpack(uint32_t codes) {
#if TEGULA_FP8_INSTRUCTIONS
  if constexpr (std::same_as<T, e4m3> || std::same_as<T, e5m2>) {
    constexpr auto kind = std::same_as<T, e4m3> ? __NV_E4M3 : __NV_E5M2;
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(codes), kind));
    return {pair.x, pair.y};
  }
#elif defined(__CUDA_ARCH__)
  if constexpr (std::same_as<T, e4m3>) {
    // Both go through float16, whose exponent is 8 too low. Only NaN's magnitude carries, and sets all of that.
    const uint32_t spread = (codes & 0xff) | (codes & 0xff00) << 8;
    const uint32_t magnitudes = spread & 0x7f007f;
    const uint32_t nans = (magnitudes + 0x10001) & 0x800080;
    const FloatPair pair = unpack<f16>((magnitudes | nans) << 7 | (spread & 0x800080) << 8);
    return {pair.first * 256, pair.second * 256};
  }
#endif
  return {T::decode(codes), T::decode(codes >> T::width)};
}

/// The codes of two values, `first` lowest, with zeros above them.
template <Narrow T>
TEGULA_HOST_DEVICE uint32_t pack(float first, float second) {
#if TEGULA_FP8_INSTRUCTIONS
  if constexpr (std::same_as<T, e4m3> || std::same_as<T, e5m2>) {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, std::same_as<T, e4m3> ? __NV_E4M3 : __NV_E5M2);
  }
#endif
  return T::encode(first) | T::encode(second) << T::width;
}

template <Narrow T>
TEGULA_HOST_DEVICE float to_float(T value) {
  return unpack<T>(value.bits).first;
}

template <Narrow T>
TEGULA_HOST_DEVICE T from_float(float value) {
  return {static_cast<uint8_t>(pack<T>(value, 0) & ((1U << T::width) - 1))};
}

/// Like `unpack`, but gives the two values in a 16-bit format, the first in the low half: a matrix operand's
/// register. This is exact, unless an e8m0 lies outside float16's range.
template <Half H, Narrow T>
TEGULA_HOST_DEVICE uint32_t widen(uint32_t codes) {
#ifdef __CUDA_ARCH__
  using Pair = std::conditional_t<std::same_as<H, f16>, __half2, __nv_bfloat162>;
  const auto as_pair = [](uint32_t word) { return reinterpret_cast<const Pair&>(word); };
  const auto as_word = [](const Pair& pair) { return reinterpret_cast<const uint32_t&>(pair); };
  constexpr int mantissa_bits = std::same_as<H, f16> ? 10 : 7;
  constexpr uint32_t bias = std::same_as<H, f16> ? 15 : 127;
  constexpr uint32_t both = 0x10001;
  // Each code at the bottom of its own half, with other bits above it.
  const uint32_t spread = T::width == 8 ? __byte_perm(codes, 0, 0x0100) : __byte_perm(codes, codes >> 4, 0x0400);

  if constexpr (TEGULA_FP8_INSTRUCTIONS && std::same_as<H, f16> && (std::same_as<T, e4m3> || std::same_as<T, e5m2>)) {
    constexpr auto kind = std::same_as<T, e4m3> ? __NV_E4M3 : __NV_E5M2;
    return as_word(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(codes), kind));
  } else if constexpr (!TEGULA_FP8_INSTRUCTIONS && std::same_as<T, e4m3>) {
    // As for e2m1 below. Only the magnitude that is NaN carries into the sign's place, and it sets the whole exponent.
    const uint32_t magnitudes = spread & 0x7f * both;
    const uint32_t nans = ((magnitudes + both) & 0x80 * both) * 0xff;
    const uint32_t placed = magnitudes << (mantissa_bits - 3) | (spread & 0x80 * both) << 8 | nans;
    return as_word(__hmul2(as_pair(placed), as_pair(((2 * bias - 7) << mantissa_bits) * both)));
  } else if constexpr (std::same_as<T, i4> || (std::same_as<T, i8> && std::same_as<H, f16>)) {
    // As in `decode`: the code goes in the low bits of the power of two whose last place is 1.
    constexpr uint32_t base = ((bias + mantissa_bits) << mantissa_bits | T::sign) * both;
    return as_word(__hsub2(as_pair((spread & (2 * T::sign - 1) * both) ^ base), as_pair(base)));
  } else if constexpr (std::same_as<T, e2m1>) {
    // The fields move into place, and a product corrects the bias, for subnormals too.
    const uint32_t placed = (spread & 7 * both) << (mantissa_bits - 1) | (spread & 8 * both) << 12;
    return as_word(__hmul2(as_pair(placed), as_pair(((2 * bias - 1) << mantissa_bits) * both)));
  }
#endif
  const FloatPair pair = unpack<T>(codes);
  if constexpr (std::same_as<H, f16>) return pack<H>(pair.first, pair.second);
#ifdef __CUDA_ARCH__
  return __byte_perm(__float_as_uint(pair.first), __float_as_uint(pair.second), 0x7632);
#else
  return std::bit_cast<uint32_t>(pair.first) >> 16 | (std::bit_cast<uint32_t>(pair.second) & 0xffff0000U);
#endif
}

}  // namespace tegula
