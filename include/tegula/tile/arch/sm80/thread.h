// Thread indices, barriers among threads, and exchanges within a warp.
#pragma once

#include "tegula/tile/arch/cuda/racecheck.h"
#include "tegula/tile/arch/lanes.h"
#include "tegula/tile/arch/types.h"

namespace tegula::tile {

TEGULA_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TEGULA_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % Lanes::warp_size); }
TEGULA_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TEGULA_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

TEGULA_DEVICE void sync_warp() {
  arch::racecheck::pass_barrier();
  __syncwarp();
}
TEGULA_DEVICE void sync_block() { __syncthreads(); }

/// Named barriers 1 to 15, among `threads` threads in whole warps. Those that wait do so at one place in the code.
TEGULA_DEVICE void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// `sync_threads` for warps that wait at different places.
TEGULA_DEVICE void sync_roles(int name, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// `sync_threads`, which also returns whether any of those threads voted yes.
TEGULA_DEVICE bool any_of_threads(int name, int threads, bool vote) {
  int any = vote ? 1 : 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
               : "+r"(any)
               : "r"(name), "r"(threads)
               : "memory");
  return any != 0;
}

// Every lane of the warp takes part in these. T is an integer or a float of 32 or 64 bits.
template <class T>
TEGULA_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}
template <class T>
TEGULA_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

/// The value of the lane `distance` below; the lowest lanes get their own.
template <class T>
TEGULA_DEVICE T shuffle_up(T value, int distance) {
  return __shfl_up_sync(~0U, value, distance);
}

/// Bit l is lane l's vote.
TEGULA_DEVICE uint64_t ballot(bool vote) { return __ballot_sync(~0U, vote ? 1 : 0); }

/// Byte i of the result is the byte of `high:low` that digit i of the hexadecimal `selector` names, 0 to 7.
TEGULA_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

/// Gives way to other warps, in a loop that polls memory.
TEGULA_DEVICE void pause() { __nanosleep(40); }

}  // namespace tegula::tile
