// A softmax that is built in parts. Scores are in base 2: the natural score times log2(e).
#pragma once

#include <cmath>
#include <limits>

#include "tegula/math/exponential.h"

namespace tegula {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// One row's softmax so far. Weights are 2^(score - base), and `sum` is their total. A masked score is -infinity.
/// A NaN score makes the sum NaN.
struct Softmax {
  /// Finite, so that a masked score has weight 0 even in a row that has seen nothing else.
  float base = std::numeric_limits<float>::lowest();
  float sum = 0;

  /// Makes room for scores up to `top`, and returns the factor for everything that was weighted so far.
  /// Weights may reach 2^slack before the base moves, so with some slack the factor is nearly always exactly 1.
  TEGULA_HOST_DEVICE float raise(float top, float slack = 0) {
    const bool moves = top > base + slack;
    const float factor = moves ? power_of_two(base - top) : 1.0F;
    base = moves ? top : base;
    sum *= factor;
    return factor;
  }

  /// Counts a score that `raise` has made room for, and returns its weight.
  TEGULA_HOST_DEVICE float add(float score) {
    const float weight = power_of_two(score - base);
    sum += weight;
    return weight;
  }

  /// Counts another part of the row, for whose base `raise` has made room, and returns the factor for its values.
  TEGULA_HOST_DEVICE float add(const Softmax& part) {
    const float factor = power_of_two(part.base - base);
    sum += factor * part.sum;
    return factor;
  }

  /// The same row with its largest score, `top`, as the base.
  [[nodiscard]] TEGULA_HOST_DEVICE Softmax rebased(float top) const {
    return sum > 0 ? Softmax{top, sum * power_of_two(base - top)} : *this;
  }

  /// The score that stands for the whole row when it is a part of a longer one; -infinity if it is empty.
  [[nodiscard]] TEGULA_HOST_DEVICE float log2_sum() const { return base + log2f(sum); }

  /// The natural log-sum-exp, or `if_empty` for a row that saw no key.
  [[nodiscard]] TEGULA_HOST_DEVICE float log_sum(float if_empty) const {
    return sum == 0 ? if_empty : log2_sum() * ln_2;
  }

  /// What turns the weighted sum of values into the output. A sink is the score of a key whose value is zero.
  [[nodiscard]] TEGULA_HOST_DEVICE float normalizer(float sink = -infinity) const {
    return sum == 0 ? 0.0F : quick_divide(1, sum + power_of_two(sink - base));
  }
};

}  // namespace tegula
