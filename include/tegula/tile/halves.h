// Operands in float16 from FP8 codes that were loaded as 16-bit pairs. That is the quickest way, but it reorders them.
#pragma once

#include "tegula/math/words.h"
#include "tegula/tile/fragments.h"

namespace tegula::tile {

/// `pairs` has 16 rows of 32 codes. Column c of `halves[h]` is code `c / 2 * 4 + 2 * h + c % 2` of its row. If `pairs`
/// was loaded transposed, row r of `halves[h]` is code `2 * r + h` of each stored row.
template <Narrow Code, bool WasTransposed>
TEGULA_DEVICE void widen_halves(Operand<f16, 16, 16> (&halves)[2], const Operand<f16, 16, 16>& pairs) {
  TEGULA_UNROLL
  for (int i = 0; i < detail::block_words; ++i) {
    const uint32_t word = WasTransposed ? permute_bytes(pairs.values[0][i], 0, 0x3120) : pairs.values[0][i];
    halves[0].values[0][i] = CodeWord<Code>::widen_pair(word, 0);
    halves[1].values[0][i] = CodeWord<Code>::widen_pair(word, 1);
  }
}

}  // namespace tegula::tile
