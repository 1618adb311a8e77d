// The vocabulary that every target shares.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tegula/math/qualifiers.h"

namespace tegula::tile {

/// A byte address in the block's shared memory.
struct Shared {
  uint32_t address;

  TEGULA_HOST_DEVICE constexpr Shared operator+(int bytes) const { return {address + bytes}; }
};

/// A byte address in the shared memory of any block of the cluster.
struct ClusterShared {
  uint32_t address;

  TEGULA_HOST_DEVICE constexpr ClusterShared operator+(int bytes) const { return {address + bytes}; }
};

/// Values that move in one memory access, of at most 16 bytes.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T values[Count];

  TEGULA_HOST_DEVICE constexpr T& operator[](int index) { return values[index]; }
  TEGULA_HOST_DEVICE constexpr const T& operator[](int index) const { return values[index]; }
};

/// The unsigned integer of 1, 2 or 4 bytes.
template <int Bytes>
using Unsigned = std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>;

/// What the L2 cache should expect of data after an access.
enum class Reuse : uint8_t { normal, none };

/// A one-dimensional grid. The threads of a block are the kernel type's `threads`.
struct Launch {
  int64_t blocks = 1;
  int shared_bytes = 0;
  int cluster = 1;  ///< Blocks in a cluster; divides `blocks`.
  void* stream = nullptr;

  /// Lets the grid start while the one before it drains, where the GPU can. The kernel must then call
  /// `wait_for_previous_grid` before it touches global memory.
  bool overlap_previous = false;
};

/// A tensor and the box that one TMA instruction moves. Axis 0 is the contiguous one.
struct TensorMapSpec {
  static constexpr int max_rank = 5;

  const void* data;
  int element_bytes;
  int rank;
  int64_t sizes[max_rank];
  int64_t stride_bytes[max_rank];  ///< Entry 0 is unused.
  int box[max_rank];
  int swizzle_bytes;  ///< 16 (no swizzle), 32, 64 or 128.
  bool is_bf16;       ///< Otherwise two bytes count as float16. Only an adding store minds.
};

/// How wgmma finds an operand in shared memory; the fields of the PTX matrix descriptor.
struct MatrixDescriptor {
  uint64_t bits;

  TEGULA_HOST_DEVICE constexpr MatrixDescriptor(Shared start, int leading_bytes, int stride_bytes, int swizzle_bytes)
      : bits((start.address & 0x3ffff) >> 4 | static_cast<uint64_t>(leading_bytes >> 4) << 16 |
             static_cast<uint64_t>(stride_bytes >> 4) << 32 | swizzle_mode(swizzle_bytes) << 62) {}

  TEGULA_HOST_DEVICE static constexpr uint64_t swizzle_mode(int bytes) {
    return bytes == 128 ? 1 : bytes == 64 ? 2 : bytes == 32 ? 3 : 0;
  }

  /// The start is in the low word, so a step through a tile costs one 32-bit addition.
  TEGULA_HOST_DEVICE constexpr MatrixDescriptor operator+(int bytes) const {
    MatrixDescriptor moved = *this;
    moved.bits = (bits & 0xffffffff00000000) | (static_cast<uint32_t>(bits) + (bytes >> 4));
    return moved;
  }
};

namespace arch {

template <int Bytes, int Fetch>
TEGULA_HOST_DEVICE void check_copy() {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16, "an asynchronous copy moves 4, 8 or 16 bytes a lane");
  static_assert(Fetch == 64 || Fetch == 128 || Fetch == 256, "L2 fetches 64, 128 or 256 bytes around a copy");
}

}  // namespace arch
}  // namespace tegula::tile
