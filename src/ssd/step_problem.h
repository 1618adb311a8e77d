// What a step kernel receives. An axis that the caller left out has size 1 or stride 0 here.
#pragma once

#include "ssd/problem.h"

namespace tegula::ssd {

constexpr int most_state = 2048;  ///< With more, the GPU step outgrows 64 KB of shared memory.
constexpr int most_step_tokens = 256;

/// All sizes are positive, and every tensor has its own type and any strides.
struct StepProblem {
  int batch;
  int tokens;
  int heads;
  int head_dim;
  int groups;
  int state;

  Pool pool;  ///< With the slots that are read.
  View<2> write_slots;
  bool writes_each_token;

  View<4> x;  ///< [row, token, head, channel], as are dt, z and out.
  View<4> dt;
  View<4> z;
  View<4> out;
  View<4> B;  ///< [row, token, group, state], as is C.
  View<4> C;
  View<3> A;  ///< [head, channel, state]
  View<2> D;  ///< [head, channel], as is dt_bias.
  View<2> dt_bias;
  StepRule step_rule;

  /// As in Mamba-1.
  [[nodiscard]] TEGULA_HOST_DEVICE bool decays_by_element() const { return A.strides[2] != 0; }

  /// Where the state after a token goes.
  [[nodiscard]] TEGULA_HOST_DEVICE int write_slot(int row, int token, int read_slot) const {
    if (!writes_each_token && token < tokens - 1) return no_slot;
    return write_slots ? pool.checked(write_slots.load_integer(row, token)) : read_slot;
  }

  /// A row that neither reads nor writes a state pads the batch. Its output is zeros.
  [[nodiscard]] TEGULA_HOST_DEVICE bool is_padding(int row, int read_slot) const {
    if (read_slot != no_slot) return false;
    TEGULA_NO_UNROLL
    for (int token = 0; token < tokens; ++token) {
      if (write_slot(row, token, no_slot) != no_slot) return false;
    }
    return true;
  }
};

extern const Kernel<StepProblem> step_gpu;

}  // namespace tegula::ssd
