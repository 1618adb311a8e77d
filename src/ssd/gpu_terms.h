// Tensor-core products in more than 16 bits. A value is a sum of bfloat16 terms, each the rounding of what those before
// it left over. One term holds a bfloat16 exactly, two a float16 and three a float32.
#pragma once

#include <algorithm>

#include "tegula/tile/tile.h"

namespace tegula::ssd {

template <class T>
constexpr int exact_terms = std::same_as<T, bf16>  ? 1
                            : std::same_as<T, f16> ? 2
                                                   : 3;

template <int Count, int Rows, int Columns, int Warps = 1>
struct Terms {
  tile::Operand<bf16, Rows, Columns, Warps> terms[Count];

  TEGULA_DEVICE float operator()(tile::Row row, tile::Column column) const {
    float sum = terms[0](row, column);
    TEGULA_UNROLL
    for (int i = 1; i < Count; ++i) sum += terms[i](row, column);
    return sum;
  }
};

/// Sets each element to `element(row, column)`.
template <int Count, int Rows, int Columns, int Warps, class Element>
TEGULA_DEVICE void generate(Terms<Count, Rows, Columns, Warps>& target, Element element) {
  tile::Accumulator<Rows, Columns, Warps> rest;
  for_each(rest, [&](tile::Row row, tile::Column column, float& value) { value = element(row, column); });
  TEGULA_UNROLL
  for (auto& term : target.terms) {
    convert(term, rest);
    for_each(rest, [&](tile::Row row, tile::Column column, float& value) { value -= term(row, column); });
  }
}

/// sums[m][n] += a[m][k] x b[n][k], without the pairs of terms that are too small to matter.
template <int CountA, int CountB, int M, int N, int K, int Warps>
TEGULA_DEVICE void multiply_add(tile::Accumulator<M, N, Warps>& sums, const Terms<CountA, M, K, Warps>& a,
                                const Terms<CountB, N, K>& b) {
  constexpr int orders = std::max(CountA, CountB);
  const auto add_to = [&](tile::Accumulator<M, N, Warps>& target) {
    TEGULA_UNROLL
    for (int order = orders - 1; order >= 0; --order) {
      TEGULA_UNROLL
      for (int i = 0; i < CountA; ++i) {
        if (i <= order && order - i < CountB) mma(target, a.terms[i], b.terms[order - i]);
      }
    }
  };
  if constexpr (orders < exact_terms<float>) {
    add_to(sums);
  } else {
    // Tensor cores round towards zero, which would add up over a long sum.
    tile::Accumulator<M, N, Warps> product{};
    add_to(product);
    for_each(sums, [&](tile::Row row, tile::Column column, float& value) { value += product(row, column); });
  }
}

/// A square tile of terms in shared memory.
template <int Count, int Size>
struct SharedTerms {
  using Tile = tile::SharedTile<bf16, Size, Size>;
  static constexpr int bytes = Count * Tile::bytes;

  tile::Shared base;

  [[nodiscard]] TEGULA_DEVICE Tile term(int index) const { return {base + index * Tile::bytes}; }

  /// The part from a corner on, of the tile or of its transpose.
  template <int Rows, int Columns, int Warps = 1, bool Transposed = false>
  [[nodiscard]] TEGULA_DEVICE auto read(int row, int column) const {
    Terms<Count, Rows, Columns, Warps> part;
    TEGULA_UNROLL
    for (int i = 0; i < Count; ++i) {
      if constexpr (Transposed) {
        load(part.terms[i], transposed(term(i)), row, column);
      } else {
        load(part.terms[i], term(i), row, column);
      }
    }
    return part;
  }

  template <int Warps>
  TEGULA_DEVICE void write(const Terms<Count, Size, Size, Warps>& source) const {
    TEGULA_UNROLL
    for (int i = 0; i < Count; ++i) store(term(i), source.terms[i]);
  }

  /// A whole block copies `rows` by `columns` of a matrix with any strides, and fills the rest with zeros. Neighbouring
  /// threads follow the axis with the smaller stride.
  template <int Threads, class T>
  TEGULA_DEVICE void fetch(const T* corner, int64_t row_stride, int64_t column_stride, int rows, int columns) const {
    constexpr int row_pairs = Size / 2;
    constexpr int turns = Size * row_pairs / Threads;
    const int thread = tile::thread_index();
    const bool down = row_stride < column_stride;
    const int row = down ? thread % Size : thread / row_pairs;
    const int column = 2 * (down ? thread / Size : thread % row_pairs);
    const int row_step = down ? 0 : Threads / row_pairs;
    const int column_step = down ? 2 * Threads / Size : 0;

    T pairs[turns][2] = {};
    int64_t offset = row * row_stride + column * column_stride;
    TEGULA_UNROLL
    for (int turn = 0; turn < turns; ++turn) {
      const int left = row + turn * row_step < rows ? columns - column - turn * column_step : 0;
      if (left > 0) pairs[turn][0] = corner[offset];
      if (left > 1) pairs[turn][1] = corner[offset + column_stride];
      offset += row_step * row_stride + column_step * column_stride;
    }
    TEGULA_UNROLL
    for (int turn = 0; turn < turns; ++turn) {
      FloatPair rest{to_float(pairs[turn][0]), to_float(pairs[turn][1])};
      TEGULA_UNROLL
      for (int i = 0; i < Count; ++i) {
        const uint32_t word = pack<bf16>(rest.first, rest.second);
        tile::store_shared(term(i).at(row + turn * row_step, column + turn * column_step), word);
        rest = {rest.first - unpack<bf16>(word).first, rest.second - unpack<bf16>(word).second};
      }
    }
  }
};

}  // namespace tegula::ssd
