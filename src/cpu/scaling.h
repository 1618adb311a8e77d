// The rules of math/scaling.h on vectors.
#pragma once

#include <array>
#include <bit>
#include <memory>

#include "tegula/math/scaling.h"

#include "cpu/vector.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

/// Element i is the greatest element of vector i.
template <class V>
[[gnu::always_inline]] inline V greatest_of_each(const V* vectors) {
  return fold_neighbours<lanes>(vectors, [](V a, V b) { return a > b ? a : b; });
}

/// The inverse of `Unscale`.
struct Rescale {
  float scale;
};

[[gnu::always_inline]] inline Floats apply(const Rescale& rescale, Floats values) { return values * rescale.scale; }

/// Quotients past 2^127, which every code saturates at, may differ from the scalar rule's.
[[gnu::always_inline]] inline Floats apply(const Unscale& unscale, Floats values) {
#ifdef __AVX2__
  static_assert(sizeof unscale == 2 * sizeof(float));
  const auto* members = reinterpret_cast<const float*>(&unscale);
  const float scale = members[0];
  const float reciprocal = members[1];
  const Floats guess = values * reciprocal;
#ifdef __AVX512F__
  const Floats remainder = _mm512_fmsub_ps(guess, broadcast(scale), values);
  constexpr int keeps_infinities = 0x110000;
  return _mm512_fixupimm_ps(_mm512_fnmadd_ps(remainder, broadcast(reciprocal), guess), guess,
                            _mm512_set1_epi32(keeps_infinities), 0);
#else
  const Floats remainder = _mm256_fmsub_ps(guess, broadcast(scale), values);
  const Floats corrected = _mm256_fnmadd_ps(remainder, broadcast(reciprocal), guess);
  return (std::bit_cast<Integers>(guess) & 0x7fffffff) == 0x7f800000 ? guess : corrected;
#endif
#else
  auto each = std::bit_cast<std::array<float, lanes> >(values);
#pragma GCC unroll 1
  for (float& value : each) value = unscale(value);
  return std::bit_cast<Floats>(each);
#endif
}

/// Room for `Most` of `Unscale` or `Rescale`.
template <class Change, int Most>
struct Changes {
  union {
    Change entries[Most];
  };

  Changes() {}  // NOLINT(modernize-use-equals-default): that would be deleted.

  /// Makes the first entries from `scale(index)`, in loops that vectorize.
  template <class Scale>
  void fill(int count, Scale scale) {
    float scales[Most];
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) scales[i] = scale(i);
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) std::construct_at(entries + i, scales[i]);
  }
};

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
