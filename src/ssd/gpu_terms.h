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

/// A tile of terms in shared memory.
template <int Count, int Size, int Width = Size>
struct SharedTerms {
  using Tile = tile::SharedTile<bf16, Size, Width>;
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
  TEGULA_DEVICE void write(const Terms<Count, Size, Width, Warps>& source) const {
    TEGULA_UNROLL
    for (int i = 0; i < Count; ++i) store(term(i), source.terms[i]);
  }

  /// A whole block copies a window whose columns have any stride, and fills the rest of the tile with zeros.
  template <int Threads, class T>
  TEGULA_DEVICE void fetch(tile::Window<const T> source, int64_t column_stride) const {
    constexpr int run = 4;
    const uintptr_t counts =
        reinterpret_cast<uintptr_t>(source.corner) / sizeof(T) | source.row_stride | source.columns;
    if (column_stride == 1 && counts % run == 0) {
      fetch_runs<Threads, run>(source);
    } else {
      fetch_pairs<Threads>(source, column_stride);
    }
  }

 private:
  template <int Threads, int Run, class T>
  TEGULA_DEVICE void fetch_runs(tile::Window<const T> source) const {
    constexpr int down = Threads * Run / Width;
    const int row = static_cast<unsigned>(tile::thread_index()) / (Width / Run);
    const int column = static_cast<unsigned>(tile::thread_index()) % (Width / Run) * Run;
    const int rows = column < source.columns ? source.rows - row : 0;
    const T* address = source.at(row, column);
    tile::Vector<T, Run> runs[Size / down] = {};
    TEGULA_UNROLL
    for (int turn = 0; turn < Size / down; ++turn, address += down * source.row_stride) {
      if (turn * down < rows) runs[turn] = tile::load_global(reinterpret_cast<const tile::Vector<T, Run>*>(address));
    }
    TEGULA_UNROLL
    for (int turn = 0; turn < Size / down; ++turn)
      put(Tile::offset(row, column) + Tile::offset(turn * down, 0), runs[turn]);
  }

  // Neighbouring threads follow the axis with the smaller stride.
  template <int Threads, class T>
  TEGULA_DEVICE void fetch_pairs(tile::Window<const T> source, int64_t column_stride) const {
    constexpr int turns = std::min(8, Size * Width / 2 / Threads);
    const auto thread = static_cast<unsigned>(tile::thread_index());
    const bool by_rows = source.row_stride < column_stride;
    const int down = by_rows ? 0 : 2 * Threads / Width;
    const int right = by_rows ? 2 * Threads / Size : 0;
    const int64_t stride = down * source.row_stride + right * column_stride;
    int row = by_rows ? thread % Size : thread / (Width / 2);
    int column = 2 * (by_rows ? thread / Size : thread % (Width / 2));
    const T* address = source.corner + row * source.row_stride + column * column_stride;
    TEGULA_NO_UNROLL
    for (; row < Size && column < Width; row += turns * down, column += turns * right) {
      tile::Vector<T, 2> pairs[turns] = {};
      TEGULA_UNROLL
      for (int turn = 0; turn < turns; ++turn, address += stride) {
        const int count = source.inside(row + turn * down, column + turn * right, 2);
        if (count > 0) pairs[turn][0] = tile::load_global(address);
        if (count > 1) pairs[turn][1] = tile::load_global(address + column_stride);
      }
      TEGULA_UNROLL
      for (int turn = 0; turn < turns; ++turn) put(Tile::offset(row + turn * down, column + turn * right), pairs[turn]);
    }
  }

  template <class T, int Run>
  TEGULA_DEVICE void put(int offset, tile::Vector<T, Run> values) const {
    tile::Vector<uint32_t, Run / 2> words[Count];
    TEGULA_UNROLL
    for (int k = 0; k < Run / 2; ++k) {
      FloatPair rest{to_float(values[2 * k]), to_float(values[2 * k + 1])};
      TEGULA_UNROLL
      for (auto& word : words) {
        word[k] = pack<bf16>(rest.first, rest.second);
        rest = {rest.first - unpack<bf16>(word[k]).first, rest.second - unpack<bf16>(word[k]).second};
      }
    }
    TEGULA_UNROLL
    for (int i = 0; i < Count; ++i) tile::store_shared(term(i).base + offset, words[i]);
  }
};

}  // namespace tegula::ssd
