// The two 16-bit floating-point formats. Conversions round to nearest even.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include "tegula/math/qualifiers.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace tegula {

struct bf16 {
  uint16_t bits;
};

struct f16 {
  uint16_t bits;
};

template <class T>
concept Half = std::same_as<T, bf16> || std::same_as<T, f16>;

struct FloatPair {
  float first;
  float second;
};

TEGULA_HOST_DEVICE float to_float(float value) { return value; }

TEGULA_HOST_DEVICE float to_float(bf16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

TEGULA_HOST_DEVICE float to_float(f16 value) {
#ifdef __CUDACC__
  return __half2float(__ushort_as_half(value.bits));
#else
  return static_cast<float>(std::bit_cast<_Float16>(value.bits));
#endif
}

template <std::same_as<float> T>
TEGULA_HOST_DEVICE T from_float(float value) {
  return value;
}

/// Values past the format's range become infinite; NaN stays NaN.
template <Half T>
TEGULA_HOST_DEVICE T from_float(float value) {
#ifdef __CUDACC__
  if constexpr (std::same_as<T, bf16>) return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = std::same_as<T, f16> ? std::bit_cast<uint16_t>(static_cast<_Float16>(value))
                                                : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : rounded)};
#endif
}

/// Two values in one 32-bit word, `first` in the low half: the order they have in memory.
template <Half T>
TEGULA_HOST_DEVICE uint32_t pack(float first, float second) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, bf16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  const __half2 pair = __floats2half2_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
#else
  return from_float<T>(first).bits | (uint32_t{from_float<T>(second).bits} << 16);
#endif
}

template <Half T>
TEGULA_HOST_DEVICE FloatPair unpack(uint32_t word) {
  if constexpr (std::same_as<T, bf16>) {
    return {std::bit_cast<float>(word << 16), std::bit_cast<float>(word & 0xffff0000U)};
  }
  return {to_float(T{static_cast<uint16_t>(word)}), to_float(T{static_cast<uint16_t>(word >> 16)})};
}

}  // namespace tegula
