// Runs of floats that a thread has just computed, stored to shared memory in one instruction. With `store_shared`, nvcc
// stores such floats one by one, and those stores conflict in the banks.
#pragma once

#include "tegula/tile/arch/target.h"

namespace tegula::tile {

template <int Count>
TEGULA_DEVICE void store_floats(Shared address, Vector<float, Count> run) {
#ifdef __CUDA_ARCH__
  auto words = std::bit_cast<Vector<uint32_t, Count>>(run);
  TEGULA_UNROLL
  for (uint32_t& word : words.values) word = arch::opaque({word}).address;
  store_shared(address, words);
#else
  store_shared(address, run);
#endif
}

}  // namespace tegula::tile
