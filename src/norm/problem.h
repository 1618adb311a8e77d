// What the norm's kernels receive, and the arithmetic that they share.
#pragma once

#include <cmath>

#include "tegula/math/exponential.h"

#include "runtime/operation.h"
#include "runtime/partial_sums.h"
#include "runtime/view.h"

namespace tegula::norm {

/// `rows` may be 0. Tensors of [row, channel] have one type, and any strides.
struct Problem {
  int rows;
  int groups;
  int group_size;
  float eps;
  bool gates_input;   ///< z is given, and comes before the norm.
  bool gates_output;  ///< z is given, and comes after it.
  View<2> x;
  View<2> z;
  View<2> out;  ///< In the backward pass, its gradient.
  View<1> weight;
  View<1> bias;

  [[nodiscard]] TEGULA_HOST_DEVICE bool has_gate() const { return gates_input || gates_output; }

  [[nodiscard]] TEGULA_HOST_DEVICE float mean(float sum) const {
    return quick_divide(sum, static_cast<float>(group_size));
  }

  /// 1 / rms, from a group's sum of squares.
  [[nodiscard]] TEGULA_HOST_DEVICE float scale(float squares) const {
    return quick_divide(1.0F, sqrtf(mean(squares) + eps));
  }
};

struct BackwardProblem : Problem {
  View<2> dx;
  View<2> dz;
  View<2> dweight;  ///< [channel, 1]
  View<1> dbias;

  [[nodiscard]] PartialSums sums(int parts, std::byte* workspace = nullptr) const {
    return {reinterpret_cast<float*>(workspace), parts, 1, groups * group_size, dweight, dbias};
  }
};

/// A few channels of one row, as they were loaded. Both passes first sum over a group's pieces, and then write each.
template <class Channels>
struct Piece {
  using Values = Channels::Values;

  Channels::Raw x{};
  Channels::Raw z{};
  Channels::Raw dout{};

  TEGULA_DEVICE void fetch(const Problem& p, Channels at, int row) {
    x = at.fetch(p.x, row);
    if (p.has_gate()) z = at.fetch(p.z, row);
  }

  TEGULA_DEVICE void fetch(const BackwardProblem& p, Channels at, int row) {
    fetch(static_cast<const Problem&>(p), at, row);
    dout = at.fetch(p.out, row);
  }

  [[nodiscard]] TEGULA_DEVICE Values squares(const Problem& p) const {
    const Values u = gated(x, p.gates_input);
    return u * u;
  }

  TEGULA_DEVICE void write(const Problem& p, Channels at, int row, float scale) const {
    Values out = Channels::widen(x) * scale * at.parameter(p.weight);
    if (p.bias && p.gates_output) out = out + at.parameter(p.bias);
    if (p.has_gate()) out = out * gate();
    if (p.bias && !p.gates_output) out = out + at.parameter(p.bias);
    at.store(p.out, out, row);
  }

  /// The norm's input times the gradient of its normalized form. At most one of the two has the gate.
  [[nodiscard]] TEGULA_DEVICE Values products(const Problem& p, Channels at) const {
    return gated(x, p.has_gate()) * Channels::widen(dout) * at.parameter(p.weight);
  }

  /// Writes dx and dz, adds to `bias_sums`, and gives this row's term of the weight's gradient.
  TEGULA_DEVICE Values write_gradients(const BackwardProblem& p, Channels at, int row, float scale, float products,
                                       float* bias_sums) const {
    const Values weight = at.parameter(p.weight);
    const Values normal = gated(x, p.gates_input) * scale;
    const Values daffine = gated(dout, p.gates_output);
    const Values du = (daffine * weight - normal * (scale * p.mean(products))) * scale;
    Values dx = du;
    if (p.gates_input) {
      dx = du * gate();
      at.store(p.dz, du * Channels::widen(x) * gate_slope(), row);
    } else if (p.gates_output) {
      at.store(p.dz, Channels::widen(dout) * (normal * weight + at.parameter(p.bias)) * gate_slope(), row);
    }
    at.store(p.dx, dx, row);
    if (p.bias) at.store_floats(bias_sums, at.load_floats(bias_sums) + daffine);
    return daffine * normal;
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Values gate() const { return Channels::widen(z) * Channels::sigmoid(Channels::widen(z)); }

  [[nodiscard]] TEGULA_DEVICE Values gate_slope() const {
    const Values sigmoid = Channels::sigmoid(Channels::widen(z));
    return sigmoid + (gate() - gate() * sigmoid);
  }

  [[nodiscard]] TEGULA_DEVICE Values gated(const Channels::Raw& raw, bool has_gate) const {
    Values values = Channels::widen(raw);
    if (has_gate) values = values * gate();
    return values;
  }
};

extern const Kernel<Problem> forward_gpu;
extern const Kernel<BackwardProblem> backward_gpu;

}  // namespace tegula::norm
