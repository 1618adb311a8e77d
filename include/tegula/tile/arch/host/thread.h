// The host's twin of sm80/thread.h.
#pragma once

#include <cstring>

#include "tegula/tile/arch/host/machine/barriers.h"

namespace tegula::tile {
namespace host {

struct Exchange {
  uint64_t value;
  int source;
  uint64_t result;
};

inline bool run_shuffle(Warp& warp) {
  for (uint64_t lanes = warp.live; lanes != 0; lanes &= lanes - 1) {
    auto& own = operands_of<Exchange>(warp, std::countr_zero(lanes));
    own.result = (warp.live >> own.source & 1) != 0 ? operands_of<Exchange>(warp, own.source).value : ~uint64_t{0};
  }
  return true;
}

inline bool run_ballot(Warp& warp) {
  uint64_t votes = 0;
  for (uint64_t lanes = warp.live; lanes != 0; lanes &= lanes - 1) {
    votes |= operands_of<uint64_t>(warp, std::countr_zero(lanes)) << std::countr_zero(lanes);
  }
  for (uint64_t lanes = warp.live; lanes != 0; lanes &= lanes - 1) {
    operands_of<uint64_t>(warp, std::countr_zero(lanes)) = votes;
  }
  return true;
}

inline constexpr Collective warp_barrier{"sync_warp", [](Warp&) { return true; }};
inline constexpr Collective block_barrier{"sync_block", arrive_named};
inline constexpr Collective named_barrier{"named barrier", arrive_named};
inline constexpr Collective lane_shuffle{"a shuffle", run_shuffle};
inline constexpr Collective lane_ballot{"a ballot", run_ballot};

}  // namespace host

inline int thread_index() { return host::self->index; }
inline int lane_index() { return host::self->lane; }
inline int block_index() { return host::self->block->index; }
inline int block_count() { return static_cast<int>(host::machine->grid.shape.blocks); }

inline void sync_warp() { host::converge(host::warp_barrier); }

inline void sync_block() {
  host::NamedArrival arrival{0, 0};
  host::converge(host::block_barrier, &arrival);
}

#if !TEGULA_CDNA
inline void sync_threads(int name, int threads) {
  host::NamedArrival arrival{name, threads};
  host::converge(host::named_barrier, &arrival, name);
}

inline void sync_roles(int name, int threads) { sync_threads(name, threads); }
#endif

template <class T>
T shuffle(T value, int lane) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "a shuffle moves an integer or a float");
  host::Exchange exchange{0, lane & (Lanes::warp_size - 1)};
  std::memcpy(&exchange.value, &value, sizeof(T));
  host::converge(host::lane_shuffle, &exchange);
  std::memcpy(&value, &exchange.result, sizeof(T));
  return value;
}

template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, lane_index() ^ mask);
}

template <class T>
T shuffle_up(T value, int distance) {
  return shuffle(value, lane_index() >= distance ? lane_index() - distance : lane_index());
}

inline uint64_t ballot(bool vote) {
  uint64_t votes = vote ? 1 : 0;
  host::converge(host::lane_ballot, &votes);
  return votes;
}

#if !TEGULA_CDNA
inline bool any_of_threads(int name, int threads, bool vote) {
  host::NamedArrival arrival{name, threads, ballot(vote) != 0};
  host::converge(host::named_barrier, &arrival, name);
  return ballot(arrival.vote) != 0;
}
#endif

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= static_cast<uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void pause() { host::give_way(); }

}  // namespace tegula::tile
