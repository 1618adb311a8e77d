// Matrices in scratch memory. An element is a 32-bit word: a float, or a pair of bf16 values that are neighbours along
// the axis that a product sums over.
#pragma once

#include <algorithm>
#include <concepts>

#include "tegula/math/integer.h"

#include "cpu/arena.h"
#include "cpu/convert.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

using Pair = uint32_t;

template <class Word>
constexpr int values_in = std::same_as<Word, Pair> ? 2 : 1;

template <class Word>
constexpr int words_for(int values) {
  return ceil_div(values, values_in<Word>);
}

constexpr int panels_for(int columns) { return ceil_div(columns, lanes); }

/// Calls `body.operator()<Word>()` with the word that multiplies tensors of this type fastest, and exactly.
template <class Body>
decltype(auto) with_word_type([[maybe_unused]] DType dtype, Body&& body) {
#ifdef __AVX512BF16__
  if (dtype == DType::bf16) return body.template operator()<Pair>();
#endif
  return body.template operator()<float>();
}

/// Stored as panels, one vector wide, so that the rows of every matrix are a constant distance apart. Both sizes are
/// padded to whole vectors. The padding may hold anything.
template <class Word>
struct Matrix {
  Vector<Word>* data;
  int rows;
  int panels;

  Matrix(Arena& arena, int least_rows, int columns) : rows(round_up(least_rows, lanes)), panels(panels_for(columns)) {
    data = arena.take<Vector<Word>>(size());
  }

  /// From one panel to the next. It is odd, so that the vectors of a row do not compete for one set of a cache.
  [[nodiscard]] ptrdiff_t stride() const { return ptrdiff_t{rows} + 1; }
  [[nodiscard]] size_t size() const { return stride() * panels; }
  Vector<Word>& operator()(int row, int panel) const { return data[panel * stride() + row]; }
  void clear() const { std::fill_n(data, size(), Vector<Word>{}); }

  /// Copies a line of a tensor into a row, from panel `first` up to `end`. Pairs come from bfloat16 only.
  [[gnu::always_inline]] void load_row(int row, Line line, int first, int end) const {
    Vector<Word>* const target = data + row;
    const ptrdiff_t step = stride();
    for (int panel = first; panel < end; ++panel) {
      const int column = (panel - first) * lanes * values_in<Word>;
      if constexpr (std::same_as<Word, Pair>) {
        target[panel * step] = std::bit_cast<Words>(line.load_bits<uint16_t, 2 * lanes>(column));
      } else {
        target[panel * step] = line.load(column);
      }
    }
  }

  [[gnu::always_inline]] void load_row(int row, Line line) const { load_row(row, line, 0, panels); }
};

/// Word `index` of a sum that runs down rows, where `row(i)` gives the floats of row i.
template <class Word, class Row>
[[gnu::always_inline]] inline Vector<Word> word_of_rows(int index, Row row) {
  if constexpr (std::same_as<Word, Pair>) {
    const Words low = zero_extend(narrow<bf16>(row(2 * index)));
    return low | zero_extend(narrow<bf16>(row(2 * index + 1))) << 16;
  } else {
    return row(index);
  }
}

/// Turns the pairs along an even row of `from`, and along the next row or zeros, into pairs down their columns.
inline void pair_rows(Matrix<Pair> to, Matrix<Pair> from, int row, bool has_next) {
  using Values = Vector<uint16_t, 2 * lanes>;
  for (int panel = 0; panel < to.panels / 2; ++panel) {
    const auto upper = std::bit_cast<Values>(from(row, panel));
    const auto lower = has_next ? std::bit_cast<Values>(from(row + 1, panel)) : Values{};
    to(row / 2, 2 * panel) = std::bit_cast<Words>(interleave<0>(upper, lower));
    to(row / 2, 2 * panel + 1) = std::bit_cast<Words>(interleave<1>(upper, lower));
  }
}

/// Transposes words. The part that both matrices have is written.
template <class Word>
void transpose(Matrix<Word> to, Matrix<Word> from) {
  for (int i = 0; i < std::min(to.panels, from.rows / lanes); ++i) {
    for (int j = 0; j < std::min(from.panels, to.rows / lanes); ++j) {
      Vector<Word> block[lanes];
      std::copy_n(&from(i * lanes, j), lanes, block);
      transpose_square(block);
      std::copy_n(block, lanes, &to(j * lanes, i));
    }
  }
}

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
