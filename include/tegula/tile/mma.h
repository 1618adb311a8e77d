// Matrix products on the tensor cores, by one warp.
#pragma once

#include "tegula/tile/blocks.h"
#include "tegula/tile/registers.h"

namespace tegula::tile {

/// sums[m][n] += a[m][k] x b[n][k], in one warp. Both operands have the summed axis as their columns.
template <Half T, int M, int N, int K, int Warps>
TEGULA_DEVICE void mma(Accumulator<M, N, Warps>& sums, const Operand<T, M, K, Warps>& a, const Operand<T, N, K>& b) {
  static_assert(K % 16 == 0, "the summed axis of a product must be a multiple of 16");
  constexpr int words = detail::block_words;
  TEGULA_UNROLL
  for (int k = 0; k < K / 16; ++k) {
    TEGULA_UNROLL
    for (int m = 0; m < sums.strips; ++m) {
      TEGULA_UNROLL
      for (int n = 0; n < N / 16; ++n) {
        detail::multiply_blocks<T>(&sums.values[m][2 * words * n], &a.values[m][words * k], &b.values[n][words * k]);
      }
    }
  }
}

}  // namespace tegula::tile
