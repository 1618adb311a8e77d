// What the operations compute, in float64, for one row of dense tensors.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

namespace tegula::definition {

using Values = std::vector<double>;
using Inputs = std::vector<Values>;

inline double silu(double x) { return x / (1 + std::exp(-x)); }

/// From x, dt, A, B, C, D, z, dt_bias and the initial state, with one group and a softplus.
inline Values scan(const Inputs& inputs) {
  enum : size_t { x, dt, A, B, C, D, z, dt_bias, initial };
  const size_t heads = inputs[A].size();
  const size_t length = inputs[dt].size() / heads;
  const size_t head_dim = inputs[x].size() / length / heads;
  const size_t size = inputs[B].size() / length;
  Values state = inputs[initial];
  Values out(inputs[x].size());
  for (size_t i = 0; i < out.size(); ++i) {
    const size_t token = i / head_dim / heads;
    const size_t head = i / head_dim % heads;
    const double step = std::log1p(std::exp(inputs[dt][i / head_dim] + inputs[dt_bias][head]));
    const double decay = std::exp(step * inputs[A][head]);
    double sum = inputs[D][head] * inputs[x][i];
    for (size_t n = 0; n < size; ++n) {
      double& value = state[i % (heads * head_dim) * size + n];
      value = decay * value + step * inputs[x][i] * inputs[B][token * size + n];
      sum += value * inputs[C][token * size + n];
    }
    out[i] = sum * silu(inputs[z][i]);
  }
  return out;
}

/// From x, the weights, the bias and the initial state, with four taps and a SiLU.
inline Values convolve(const Inputs& inputs) {
  enum : size_t { x, weight, bias, initial };
  const size_t channels = inputs[bias].size();
  Values out(inputs[x].size());
  for (size_t i = 0; i < out.size(); ++i) {
    const size_t channel = i % channels;
    double sum = inputs[bias][channel];
    for (size_t tap = 0; tap < 4; ++tap) {
      const size_t place = i / channels + tap;
      const double input =
          place < 3 ? inputs[initial][3 * channel + place] : inputs[x][(place - 3) * channels + channel];
      sum += inputs[weight][4 * channel + tap] * input;
    }
    out[i] = silu(sum);
  }
  return out;
}

/// From x, the weights and z, with one group that is gated first.
inline Values normalize(const Inputs& inputs) {
  enum : size_t { x, weight, z };
  const size_t channels = inputs[weight].size();
  Values out(inputs[x].size());
  for (size_t first = 0; first < out.size(); first += channels) {
    double squares = 0;
    for (size_t i = first; i < first + channels; ++i) {
      out[i] = inputs[x][i] * silu(inputs[z][i]);
      squares += out[i] * out[i];
    }
    const double scale = 1 / std::sqrt(squares / static_cast<double>(channels) + 1e-6);
    for (size_t i = 0; i < channels; ++i) out[first + i] *= scale * inputs[weight][i];
  }
  return out;
}

/// Each row of `q` attends to the rows of `cache` that `slots` names.
inline Values attend(const Values& q, const Values& cache, std::span<const int> slots, size_t width,
                     size_t value_width) {
  Values out(q.size() / width * value_width);
  for (size_t row = 0; row < q.size() / width; ++row) {
    const std::span sums(&out[row * value_width], value_width);
    double total = 0;
    for (const size_t slot : slots) {
      double score = 0;
      for (size_t i = 0; i < width; ++i) score += q[row * width + i] * cache[slot * width + i];
      const double weight = std::exp(score / std::sqrt(width));
      for (size_t i = 0; i < value_width; ++i) sums[i] += weight * cache[slot * width + i];
      total += weight;
    }
    for (double& sum : sums) sum /= total;
  }
  return out;
}

}  // namespace tegula::definition
