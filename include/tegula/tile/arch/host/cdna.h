// The host's twins of the instructions that only CDNA has. They follow `host::emulator.chip`.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/arch/host/memory.h"
#include "tegula/tile/arch/host/thread.h"

namespace tegula::tile {
namespace host {

struct WaveProduct {
  float* sums;
  const uint32_t* a;
  const uint32_t* b;
};

/// Element i of lane l of either factor is its row l % 16 at k = 4 (l / 16) + i.
template <Half T>
bool multiply_in_wave(Warp& warp) {
  require_all_lanes(warp);
  float a[16][16];  // Both are [k][row].
  float b[16][16];
  for (int lane = 0; lane < warp_lanes; ++lane) {
    const auto spread = [&](float (&matrix)[16][16], const uint32_t* words) {
      for (int word = 0; word < 2; ++word) {
        const FloatPair pair = unpack<T>(words[word]);
        matrix[lane / 16 * 4 + 2 * word][lane % 16] = pair.first;
        matrix[lane / 16 * 4 + 2 * word + 1][lane % 16] = pair.second;
      }
    };
    spread(a, operands_of<WaveProduct>(warp, lane).a);
    spread(b, operands_of<WaveProduct>(warp, lane).b);
  }
  float product[16][16] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 16; ++column) product[row][column] += a[k][row] * b[k][column];
    }
  }
  const arch::SumMap map = emulator.chip.sums;
  for (int lane = 0; lane < warp_lanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int other = map.group_step * (lane / 16) + map.element_step * i;
      operands_of<WaveProduct>(warp, lane).sums[i] +=
          map.lanes_are_rows ? product[lane % 16][other] : product[other][lane % 16];
    }
  }
  return true;
}

template <Half T>
inline constexpr Collective wave_product{"mfma", multiply_in_wave<T>};

struct TransposingLoad {
  Shared address;
  Vector<uint16_t, 4> result;
};

inline bool run_transposing_load(Warp& warp) {
  require_all_lanes(warp);
  if (!emulator.chip.has_transposing_load) fault({emulator.chip.name, " has no ds_read_tr"});
  for (int lane = 0; lane < warp_lanes; ++lane) {
    uint16_t elements[4];
    read_shared(*warp.block, operands_of<TransposingLoad>(warp, lane).address, elements, 8, agent_of(*self),
                "ds_read_tr");
    for (int i = 0; i < 4; ++i) {
      operands_of<TransposingLoad>(warp, lane / 16 * 16 + lane % 4 * 4 + i).result[lane / 4 % 4] = elements[i];
    }
  }
  return true;
}

inline bool run_agreement(Warp& warp) {
  require_all_lanes(warp);
  for (int lane = 1; lane < warp_lanes; ++lane) {
    if (operands_of<uint64_t>(warp, lane) != operands_of<uint64_t>(warp, 0)) {
      fault({"divergence: the tile and the window of a copy must be the same in all lanes of a warp"});
    }
  }
  return true;
}

inline constexpr Collective transposing_load{"ds_read_tr", run_transposing_load};
inline constexpr Collective agreement{"a copy of a tile", run_agreement};

inline void start_direct(Shared first, const void* source, int bytes, int valid_bytes) {
  if (bytes > emulator.chip.direct_bytes) fault({emulator.chip.name, " has no direct load of ", bytes, " bytes"});
  start_copy(first + bytes * self->lane, source, bytes, valid_bytes);
}

}  // namespace host

namespace arch {

inline const Chip& chip() { return host::emulator.chip; }

template <class T>
T uniform(T value) {
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const void*>(&value), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
  host::converge(host::agreement, &bits);
  return value;
}

template <int Bytes>
void load_direct(Shared first, const void* range, uint32_t range_bytes, uint32_t offset) {
  const bool inside = uint64_t{offset} + Bytes <= range_bytes;
  host::start_direct(first, static_cast<const std::byte*>(range) + offset, Bytes, inside ? Bytes : 0);
}

template <int Bytes>
void load_direct(Shared first, const void* source) {
  host::start_direct(first, source, Bytes, Bytes);
}

template <Half T>
void mfma_16x16x16(float* sums, const uint32_t* a, const uint32_t* b) {
  host::WaveProduct product{sums, a, b};
  host::converge(host::wave_product<T>, &product);
}

inline Vector<uint32_t, 2> load_transposing(Shared address) {
  host::TransposingLoad load{address};
  host::converge(host::transposing_load, &load);
  return std::bit_cast<Vector<uint32_t, 2>>(load.result);
}

}  // namespace arch
}  // namespace tegula::tile
