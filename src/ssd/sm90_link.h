// Between the two passes: links the pieces' summaries into the state at the start of each segment.
#pragma once

#include "ssd/sm90_block.h"

namespace tegula::ssd::sm90 {

/// A thread takes four elements of one slab's state through all the pieces of its unit.
struct Link {
  using Quad = Vector<float, 4>;
  static constexpr int threads = 256;
  static constexpr int in_flight = 8;

  Problem problem;
  Schedule schedule;
  Workspace workspace;
  int state_size;

  [[nodiscard]] TEGULA_HOST_DEVICE int slab_blocks() const { return slab_channels * state_size / 4 / threads; }

  TEGULA_DEVICE void operator()() const {
    allow_next_grid();
    const int slab = block_index() / slab_blocks() % schedule.width;
    const int unit_index = schedule.whole_units + block_index() / slab_blocks() / schedule.width;
    const int element = (block_index() % slab_blocks() * threads + thread_index()) * 4;
    const Unit unit = schedule.unit(unit_index);
    const auto quad = [&](int index) {
      return reinterpret_cast<Quad*>(workspace.states + int64_t{index + slab} * slab_channels * state_size + element);
    };
    wait_for_previous_grid();
    if (slab >= unit.slabs) return;

    Quad state = {};
    const int pieces = schedule.unit_pieces();
    int segment = 0;
    for (int first = 0; first < pieces; first += in_flight) {
      Quad added[in_flight];
      Summary summaries[in_flight];
      TEGULA_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        if (first + i >= pieces) break;
        const int index = schedule.piece_state(unit_index, first + i);
        added[i] = load_global(quad(index));
        summaries[i] = load_global(workspace.summaries + index + slab);
      }
      TEGULA_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        if (first + i >= pieces) break;
        const Summary summary = summaries[i];
        if (summary.start == no_slot) state = {};
        if (summary.start >= 0) {
          state = initial_state(summary.start, unit.first_slab + slab, element);
          store_global(quad(schedule.copied_state(unit_index, segment)), state);
        }
        TEGULA_UNROLL
        for (int k = 0; k < 4; ++k) state[k] = state[k] * summary.decay + added[i][k];
        if (first + i + 1 == (segment + 1) * schedule.segment_pieces) {
          store_global(quad(schedule.start_state(unit_index, ++segment)), state);
        }
      }
    }
  }

  [[nodiscard]] TEGULA_DEVICE Quad initial_state(int slot, int slab, int element) const {
    const int channel = schedule.channel_of(slab) + element / state_size;
    const int column = element % state_size;
    Quad state = {};
    if (channel >= problem.head_dim || column >= problem.state) return state;
    TEGULA_UNROLL
    for (int k = 0; k < 4; ++k) state[k] = problem.initial.states.load(slot, schedule.head_of(slab), channel, column + k);
    return state;
  }
};

}  // namespace tegula::ssd::sm90
