// The host's twin of sm80/matrix.h.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/arch/host/machine/schedule.h"
#include "tegula/tile/arch/host/machine/shared_memory.h"

namespace tegula::tile {
namespace host {

struct MatrixMove {
  Shared row;
  uint32_t words[4];
};

/// Lane l holds elements 2 (l % 4) and the next of row l / 4 of each matrix, or of its transpose.
template <bool Store, bool Transpose, int Count>
bool move_matrices(Warp& warp) {
  require_all_lanes(warp);
  std::array<uint32_t, warp_lanes> addresses{};
  for (int matrix = 0; matrix < Count; ++matrix) {
    uint16_t rows[8][8];
    const auto element = [&](int lane, int half) -> uint16_t& {
      return Transpose ? rows[lane % 4 * 2 + half][lane / 4] : rows[lane / 4][lane % 4 * 2 + half];
    };
    for (int lane = 0; Store && lane < warp_lanes; ++lane) {
      const uint32_t word = operands_of<MatrixMove>(warp, lane).words[matrix];
      element(lane, 0) = word & 0xffff;
      element(lane, 1) = word >> 16;
    }
    for (int row = 0; row < 8; ++row) {
      const Shared address = operands_of<MatrixMove>(warp, 8 * matrix + row).row;
      addresses[8 * matrix + row] = address.address;
      if constexpr (Store) {
        write_shared(*warp.block, address, rows[row], 16, "stmatrix");
      } else {
        read_shared(*warp.block, address, rows[row], 16, agent_of(*self), "ldmatrix");
      }
    }
    for (int lane = 0; !Store && lane < warp_lanes; ++lane) {
      operands_of<MatrixMove>(warp, lane).words[matrix] = element(lane, 0) | uint32_t{element(lane, 1)} << 16;
    }
  }
  if (emulator.count_banks) count_passes(addresses, 16);
  return true;
}

template <bool Store, bool Transpose, int Count>
inline constexpr Collective matrix_move{Store ? "stmatrix" : "ldmatrix", move_matrices<Store, Transpose, Count>};

inline bool transpose_words(Warp& warp) {
  require_all_lanes(warp);
  uint16_t rows[8][8];
  for (int lane = 0; lane < warp_lanes; ++lane)
    std::memcpy(&rows[lane / 4][lane % 4 * 2], &operands_of<uint32_t>(warp, lane), 4);
  for (int lane = 0; lane < warp_lanes; ++lane) {
    operands_of<uint32_t>(warp, lane) = rows[lane % 4 * 2][lane / 4] | uint32_t{rows[lane % 4 * 2 + 1][lane / 4]} << 16;
  }
  return true;
}

inline constexpr Collective matrix_transpose{"movmatrix", transpose_words};

/// sums[16][width] += a x b, where a is [16 summed][a_stride] and b is [16 summed][width].
[[gnu::noinline]] inline void multiply_strip(float* sums, const float* a, size_t a_stride, const float* b,
                                             size_t width) {
  using Floats [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
  for (size_t top = 0; top < 16; top += 8) {
    for (size_t column = 0; column < width; column += 8) {
      Floats rows[8] = {};
      for (size_t k = 0; k < 16; ++k) {
        const Floats right = *reinterpret_cast<const Floats*>(b + k * width + column);
#pragma GCC unroll 8
        for (size_t row = 0; row < 8; ++row) rows[row] += a[k * a_stride + top + row] * right;
      }
#pragma GCC unroll 8
      for (size_t row = 0; row < 8; ++row) *reinterpret_cast<Floats*>(sums + (top + row) * width + column) += rows[row];
    }
  }
}

/// Writes a lane's `count` words of a 16 x 16 left factor, or with two, of a 8 x 16 right one, to [summed][stride].
template <class T>
void spread_factor(float* matrix, int stride, int lane, const uint32_t* words, int count) {
  const int row_slots = count / 2;
  for (int word = 0; word < count; ++word) {
    const auto pair = std::bit_cast<std::array<T, 2>>(words[word]);
    const int at =
        arch::NvidiaLanes::column(lane, word / row_slots * 2) * stride + arch::NvidiaLanes::row(lane, word % row_slots);
    matrix[at] = to_float(pair[0]);
    matrix[at + stride] = to_float(pair[1]);
  }
}

/// Calls `visit(register, place)` for each pair of a lane's sums, with its place in a strip of [16][width].
template <class Visit>
void for_each_sum_pair(float* registers, float* strip, int width, int lane, Visit visit) {
  for (int pair = 0; pair < width / 4; ++pair) {
    const int at = arch::NvidiaLanes::row(lane, pair % 2) * width + arch::NvidiaLanes::column(lane, pair / 2 * 2);
    visit(registers + ptrdiff_t{2} * pair, strip + at);
  }
}

struct WarpProduct {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

template <Half T>
bool multiply_in_warp(Warp& warp) {
  require_all_lanes(warp);
  float a[16 * 16];
  float b[16 * 8];
  float product[16 * 8] = {};
  for (int lane = 0; lane < warp_lanes; ++lane) {
    spread_factor<T>(a, 16, lane, operands_of<WarpProduct>(warp, lane).a, 4);
    spread_factor<T>(b, 8, lane, operands_of<WarpProduct>(warp, lane).b, 2);
  }
  multiply_strip(product, a, 16, b, 8);
  for (int lane = 0; lane < warp_lanes; ++lane) {
    for_each_sum_pair(operands_of<WarpProduct>(warp, lane).sums, product, 8, lane, [](float* sums, const float* more) {
      sums[0] += more[0];
      sums[1] += more[1];
    });
  }
  return true;
}

template <Half T>
inline constexpr Collective warp_product{"mma", multiply_in_warp<T>};

}  // namespace host

namespace arch {

template <bool Transpose>
void load_matrices(uint32_t* words, Shared row) {
  host::MatrixMove move{row};
  host::converge(host::matrix_move<false, Transpose, 4>, &move);
  std::copy_n(move.words, 4, words);
}

template <bool Transpose, int Count>
void store_matrices(Shared row, const uint32_t* words) {
  static_assert(Count == 2 || Count == 4, "stmatrix is wrapped for two or four matrices");
  host::MatrixMove move{row};
  std::copy_n(words, Count, move.words);
  host::converge(host::matrix_move<true, Transpose, Count>, &move);
}

inline uint32_t transpose_matrix(uint32_t word) {
  host::converge(host::matrix_transpose, &word);
  return word;
}

template <Half T>
void mma_16x8x16(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  host::WarpProduct product{sums, a, {b0, b1}};
  host::converge(host::warp_product<T>, &product);
}

}  // namespace arch
}  // namespace tegula::tile
