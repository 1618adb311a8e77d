// Gradients of parameters. Each part of the tokens leaves sums of its own, which are then added in a fixed order: that
// gives the same bits from run to run, where atomics would not.
#pragma once

#include <cstddef>

#include "runtime/view.h"

namespace tegula {

/// Floats of [parts, taps + 1 or taps, channels] in a workspace: a line for each tap of a weight, then a bias's, if
/// any.
struct PartialSums {
  float* data;
  int parts;
  int taps;
  int channels;
  View<2> weight;  ///< [channel, tap]: where the totals go, as is `bias`.
  View<1> bias;

  [[nodiscard]] TEGULA_HOST_DEVICE int lines() const { return taps + (bias ? 1 : 0); }
  [[nodiscard]] size_t bytes() const { return sizeof(float) * parts * lines() * channels; }

  [[nodiscard]] TEGULA_HOST_DEVICE float* line(int part, int index) const {
    return data + (int64_t{part} * lines() + index) * channels;
  }

  TEGULA_HOST_DEVICE void store_total(float total, int index, int channel) const {
    if (index < taps) {
      weight.store(total, channel, index);
    } else {
      bias.store(total, channel);
    }
  }

  void add_up_on_cpu() const;
  void add_up_on_gpu(void* stream) const;
};

}  // namespace tegula
