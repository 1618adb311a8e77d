// Matrix instructions of one wave.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/arch/cdna/memory.h"

namespace tegula::tile::arch {

template <class T>
using Four [[clang::ext_vector_type(4)]] = T;

/// MFMA 16x16x16: `sums[0..3]` += `a[0..1]` x `b[0..1]` transposed. The chip's `SumMap` says where the sums lie.
template <Half T>
TEGULA_DEVICE void mfma_16x16x16(float* sums, const uint32_t* a, const uint32_t* b) {
  using Factor = Four<std::conditional_t<std::same_as<T, bf16>, int16_t, _Float16>>;
  const auto left = std::bit_cast<Factor>(Words<2>{a[0], a[1]});
  const auto right = std::bit_cast<Factor>(Words<2>{b[0], b[1]});
  Four<float> result{sums[0], sums[1], sums[2], sums[3]};
  if constexpr (std::same_as<T, bf16>) {
    result = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left, right, result, 0, 0, 0);
  } else {
    result = __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, result, 0, 0, 0);
  }
  TEGULA_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] = result[i];
}

/// ds_read_b64_tr_b16, on a chip that has it. Each lane points at four 16-bit elements. Element n of lane l's result is
/// element l % 4 of lane l / 16 * 16 + l / 4 % 4 + 4 n.
TEGULA_DEVICE Vector<uint32_t, 2> load_transposing([[maybe_unused]] Shared address) {
#ifdef __gfx950__
  return std::bit_cast<Vector<uint32_t, 2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(pointer<Four<int16_t>>(address)));
#else
  __builtin_unreachable();
#endif
}

}  // namespace tegula::tile::arch
