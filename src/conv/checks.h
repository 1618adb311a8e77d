// Limits of the convolution, for its front and the mixer's.
#pragma once

#include "conv/problem.h"
#include "runtime/check.h"

namespace tegula::conv {

constexpr int most_tokens = 1 << 29;

inline int checked_width(const Argument& weight, int64_t width) {
  if (width < 2 || width > most_width) weight.refuse("must have a width of 2 to ", most_width, ", found ", width);
  return static_cast<int>(width);
}

/// The inputs that a step's state holds for each channel.
inline int checked_history(const Argument& state, int64_t size, int width) {
  if (size < width - 1) state.refuse("must hold at least ", width - 1, " inputs a channel, found ", size);
  return counted(state, "inputs a channel", size, most_tokens);
}

}  // namespace tegula::conv
