// Matrix instructions of a warpgroup: four warps, the first of which has an index that four divides.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/arch/sm90/wgmma_operands.h"
#include "tegula/tile/arch/types.h"

namespace tegula::tile {
namespace arch {

/// Keeps the compiler from moving its own uses of a register across a wgmma fence or wait.
TEGULA_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TEGULA_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

TEGULA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TEGULA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
TEGULA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Operands 0-3 are A in registers, 4 is A's descriptor, 5 is B's, and 6 says whether to add. They are declared as
// outputs only to come before the accumulators, and so have the same numbers at every width.
#define TEGULA_WGMMA(width, type, a_text, transposes)                                                              \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %6, 0; wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type \
               "." type " {" TEGULA_NAMES_##width "}, " a_text ", %5, add, 1, 1, " transposes ";}"                 \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(a_bits), "+l"(b_bits), "+r"(add),            \
                 TEGULA_SUMS_##width                                                                               \
               : "n"(int{TransposeA}), "n"(int{TransposeB})                                                        \
               : "memory")
#define TEGULA_WGMMA_TYPE(width, type, a_flag, b_flag)   \
  if constexpr (InRegisters) {                           \
    TEGULA_WGMMA(width, type, "{%0,%1,%2,%3}", b_flag);  \
  } else {                                               \
    TEGULA_WGMMA(width, type, "%4", a_flag ", " b_flag); \
  }
#define TEGULA_WGMMA_WIDTH(width, a_flag, b_flag)      \
  if constexpr (Width == (width)) {                    \
    if constexpr (std::same_as<T, bf16>) {             \
      TEGULA_WGMMA_TYPE(width, "bf16", a_flag, b_flag) \
    } else {                                           \
      TEGULA_WGMMA_TYPE(width, "f16", a_flag, b_flag)  \
    }                                                  \
  }

template <Half T, int Width, bool InRegisters, bool TransposeA, bool TransposeB>
TEGULA_DEVICE void wgmma_instruction(float* sums, uint32_t* a, uint64_t a_bits, uint64_t b_bits, int add) {
  static_assert(Width > 0 && Width <= 256 && Width % (Width <= 128 ? 8 : 32) == 0,
                "wgmma is wrapped for multiples of 8 columns up to 128, and of 32 up to 256");
  TEGULA_WGMMA_WIDTHS(TEGULA_WGMMA_WIDTH)
}

#undef TEGULA_WGMMA_WIDTH
#undef TEGULA_WGMMA_TYPE
#undef TEGULA_WGMMA

/// Starts `sums[0 .. Width / 2)` (+)= A x B, for 64 x 16 by 16 x Width. A transposed operand is one whose contiguous
/// axis is not the summed one.
template <Half T, int Width, bool TransposeA, bool TransposeB>
TEGULA_DEVICE void wgmma(float* sums, MatrixDescriptor a, MatrixDescriptor b, bool add) {
  uint32_t unused[4] = {};
  wgmma_instruction<T, Width, false, TransposeA, TransposeB>(sums, unused, a.bits, b.bits, add);
}

/// The same with A in `a[0..3]`, which must not change until the wait.
template <Half T, int Width, bool TransposeB>
TEGULA_DEVICE void wgmma(float* sums, uint32_t* a, MatrixDescriptor b, bool add) {
  wgmma_instruction<T, Width, true, false, TransposeB>(sums, a, 0, b.bits, add);
}

#define TEGULA_WGMMA_E4M3(width, a_flag, b_flag)                                                                       \
  if constexpr (Width == (width)) {                                                                                    \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %6, 0; wgmma.mma_async.sync.aligned.m64n" #width                   \
                 "k32.f32.e4m3.e4m3 {" TEGULA_NAMES_##width "}, %4, %5, add, 1, 1;}"                                   \
                 : "+r"(none[0]), "+r"(none[1]), "+r"(none[2]), "+r"(none[3]), "+l"(a.bits), "+l"(b.bits), "+r"(adds), \
                   TEGULA_SUMS_##width                                                                                 \
                 :                                                                                                     \
                 : "memory");                                                                                          \
  }

/// The same for e4m3, 64 x 32 by 32 x Width. Both are in shared memory, with the summed axis contiguous.
/// Sums keep about 14 bits.
template <int Width>
TEGULA_DEVICE void wgmma_e4m3(float* sums, MatrixDescriptor a, MatrixDescriptor b, bool add) {
  uint32_t none[4] = {};
  int adds = add;
  TEGULA_WGMMA_WIDTHS(TEGULA_WGMMA_E4M3)
}
#undef TEGULA_WGMMA_E4M3

}  // namespace arch

/// A warpgroup gives up, or waits to get, registers, until each thread has `Count`: a multiple of 8 from 24 to 256.
template <int Count>
TEGULA_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
TEGULA_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace tegula::tile
