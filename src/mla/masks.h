// A query's mask over a run of keys, as GPU kernels take it.
#pragma once

#include "mla/problem.h"

namespace tegula::mla {

/// Bit i, of the first `Keys`, says whether a query sees key `first_key + i`. The others are 0.
template <class Bits, int Keys>
TEGULA_DEVICE Bits visible_keys(const Problem& problem, const Request& request, int query, int first_key) {
  const int count = within(problem.key_limit(request, query) - first_key, 0, Keys);
  Bits bits = count == 8 * sizeof(Bits) ? ~Bits{0} : (Bits{1} << count) - 1;
  TEGULA_NO_UNROLL
  for (int i = larger(problem.unmasked_keys(request) - first_key, 0); problem.mask && i < count; ++i) {
    if (!problem.sees(request, query, first_key + i)) bits ^= Bits{1} << i;
  }
  return bits;
}

}  // namespace tegula::mla
