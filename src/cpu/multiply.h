// The matrix product: a tile of sums stays in registers, while words of the left matrix are broadcast against vectors
// of the right one.
#pragma once

#include "cpu/matrix.h"
#include "cpu/prefetch.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

/// A left matrix that is read with its axes exchanged, at no cost.
template <class Word>
struct Transposed {
  explicit Transposed(Matrix<Word> matrix) : matrix(matrix) {}

  Matrix<Word> matrix;
};

/// Rows past `rows`, up to a whole vector, may be computed too.
struct Product {
  int rows;
  int panels;
  int depth;  ///< In words.
  Prefetcher* prefetcher = nullptr;
  bool lower = false;  ///< The left matrix is zero from its diagonal to the end of that panel, and unset after it.
};

namespace detail {

[[gnu::always_inline]] inline Floats multiply_add(float left, Floats right, Floats sum) { return left * right + sum; }

#ifdef __AVX512BF16__
[[gnu::always_inline]] inline Floats multiply_add(Pair left, Words right, Floats sum) {
  return _mm512_dpbf16_ps(sum, std::bit_cast<__m512bh>(right), std::bit_cast<__m512bh>(broadcast(left)));
}
#endif

// The left words of a tile, for the steps of the sum from `k`, a multiple of `lanes`, up to the next multiple.
template <class Word>
[[gnu::always_inline]] inline auto left_words(Matrix<Word> left, int first_row, int k) {
  const auto* words = reinterpret_cast<const Word*>(&left(first_row, k / lanes));
  return [words](int row, int step) { return words[row * lanes + step]; };
}

template <class Word>
[[gnu::always_inline]] inline auto left_words(Transposed<Word> left, int first_row, int k) {
  const auto* words = reinterpret_cast<const Word*>(&left.matrix(k, first_row / lanes)) + first_row % lanes;
  return [words](int row, int step) { return words[step * lanes + row]; };
}

template <int Panels, class Left, class Word, class Finish>
[[gnu::noinline]] void multiply_panels(Left left, Matrix<Word> right, Product product, int first_panel, Finish finish) {
  constexpr int rows = std::min(registers / 2 / Panels, lanes);
  for (int first_row = 0; first_row < product.rows; first_row += rows) {
    Floats sums[rows][Panels] = {};
    const int depth = product.lower ? std::min(product.depth, words_for<Word>(first_row + rows)) : product.depth;
    for (int k = 0; k < depth; k += lanes) {
      if (product.prefetcher != nullptr) product.prefetcher->step();
      const auto word = left_words(left, first_row, k);
      const Vector<Word>* vectors = &right(k, first_panel);
      const int steps = std::min(lanes, depth - k);
#pragma GCC unroll 1
      for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
        for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 4
          for (int panel = 0; panel < Panels; ++panel) {
            const Vector<Word> vector = vectors[panel * right.stride() + step];
            sums[row][panel] = multiply_add(word(row, step), vector, sums[row][panel]);
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) {
#pragma GCC unroll 16
      for (int row = 0; row < rows; ++row) finish(first_row + row, first_panel + panel, sums[row][panel]);
    }
  }
}

}  // namespace detail

/// Calls `finish(row, panel, sum)` with each vector of left x right. Each sum adds its terms in order, so it does not
/// depend on the other sizes. `finish` should capture by value, which keeps its pointers in registers.
template <class Left, class Word, class Finish>
void multiply(Left left, Matrix<Word> right, Product product, Finish finish) {
  constexpr int wide = registers / 8;
  int panel = 0;
  for (; panel + wide <= product.panels; panel += wide) {
    detail::multiply_panels<wide>(left, right, product, panel, finish);
  }
  for (; panel < product.panels; ++panel) detail::multiply_panels<1>(left, right, product, panel, finish);
}

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
