// Matrix instructions of one warp.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/arch/sm80/memory.h"
#include "tegula/tile/arch/sm80/thread.h"

namespace tegula::tile::arch {

/// ldmatrix: four 8x8 matrices of 16-bit elements into `words[0..3]`. Lane l gives row l % 8 of matrix l / 8.
template <bool Transpose>
TEGULA_DEVICE void load_matrices(uint32_t* words, Shared row) {
#define TEGULA_LDMATRIX(modifier)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
               : "r"(row.address)                                                          \
               : "memory")
  if constexpr (Transpose) {
    TEGULA_LDMATRIX(".trans");
  } else {
    TEGULA_LDMATRIX("");
  }
#undef TEGULA_LDMATRIX
}

/// movmatrix: transposes an 8x8 matrix of 16-bit elements, of which each lane holds a word.
TEGULA_DEVICE uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// stmatrix, the reverse of `load_matrices`, for `Count` matrices: 2 or 4. Before Hopper, plain stores do it.
template <bool Transpose, int Count>
TEGULA_DEVICE void store_matrices(Shared row, const uint32_t* words) {
  static_assert(Count == 2 || Count == 4, "stmatrix is wrapped for two or four matrices");
#if __CUDA_ARCH__ < 900
  TEGULA_UNROLL
  for (int matrix = 0; matrix < Count; ++matrix) {
    const Shared own{shuffle(row.address, 8 * matrix + lane_index() / 4)};
    store_shared(own + lane_index() % 4 * 4, Transpose ? transpose_matrix(words[matrix]) : words[matrix]);
  }
  sync_warp();
#else
#define TEGULA_STMATRIX(modifier)                                                                                \
  if constexpr (Count == 4) {                                                                                    \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row.address), \
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])                                      \
                 : "memory");                                                                                    \
  } else {                                                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 [%0], {%1,%2};" ::"r"(row.address),       \
                 "r"(words[0]), "r"(words[1])                                                                    \
                 : "memory");                                                                                    \
  }
  if constexpr (Transpose) {
    TEGULA_STMATRIX(".trans")
  } else {
    TEGULA_STMATRIX("")
  }
#undef TEGULA_STMATRIX
#endif
}

/// mma.sync m16n8k16: `sums[0..3]` += `a[0..3]` x `b0, b1`.
template <Half T>
TEGULA_DEVICE void mma_16x8x16(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define TEGULA_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::same_as<T, bf16>) {
    TEGULA_MMA("bf16");
  } else {
    TEGULA_MMA("f16");
  }
#undef TEGULA_MMA
}

}  // namespace tegula::tile::arch
