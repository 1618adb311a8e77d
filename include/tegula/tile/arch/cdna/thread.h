// CDNA's side of sm80/thread.h. A warp is a wave of 64 lanes. There are no named barriers.
#pragma once

#include <bit>
#include <type_traits>

#include "tegula/tile/arch/lanes.h"
#include "tegula/tile/arch/types.h"

namespace tegula::tile {
namespace arch {

/// The chip that this pass of the compiler is for.
TEGULA_DEVICE constexpr Chip chip() {
#if defined(__gfx950__)
  return gfx950;
#elif defined(__gfx942__)
  return gfx942;
#elif defined(__gfx928__) || defined(__gfx936__)
  return hygon;
#elif defined(__gfx90a__) || !defined(__HIP_DEVICE_COMPILE__)
  return gfx90a;
#else
#error "tegula runs on gfx90a, gfx942 and gfx950"
#endif
}

// Applies a move between lanes to each word of a value of 32 or 64 bits.
template <class T, class Move>
TEGULA_DEVICE T move_words(T value, Move move) {
  auto words = std::bit_cast<Vector<int, sizeof(T) / 4>>(value);
  for (int& word : words.values) word = move(word);
  return std::bit_cast<T>(words);
}

/// A value that all lanes agree on, in scalar registers.
template <class T>
TEGULA_DEVICE T uniform(T value) {
  return move_words(value, [](int word) { return __builtin_amdgcn_readfirstlane(word); });
}

}  // namespace arch

TEGULA_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
TEGULA_DEVICE int lane_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x() % Lanes::warp_size); }
TEGULA_DEVICE int block_index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
TEGULA_DEVICE int block_count() {
  return static_cast<int>(__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x());
}

TEGULA_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

TEGULA_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

template <class T>
TEGULA_DEVICE T shuffle(T value, int lane) {
  if constexpr (sizeof(T) < 4) {
    return static_cast<T>(shuffle(int{value}, lane));
  } else {
    return arch::move_words(value, [&](int word) { return __builtin_amdgcn_ds_bpermute(4 * (lane & 63), word); });
  }
}

template <class T>
TEGULA_DEVICE T shuffle_xor(T value, int mask) {
  return shuffle(value, lane_index() ^ mask);
}

template <class T>
TEGULA_DEVICE T shuffle_up(T value, int distance) {
  return shuffle(value, lane_index() >= distance ? lane_index() - distance : lane_index());
}

TEGULA_DEVICE uint64_t ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }

TEGULA_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  // v_perm_b32 takes a byte for each digit.
  const uint32_t pairs = (selector & 0x77) | (selector & 0x7700) << 8;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

TEGULA_DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

}  // namespace tegula::tile
