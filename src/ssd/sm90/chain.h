// Where a unit has many pieces, each of its segments would add up most of them again. This kernel, between the two
// passes, does that once: a segment's last piece then holds the whole state at its end.
#pragma once

#include "ssd/sm90/state.h"

namespace tegula::ssd::sm90 {

/// A thread takes four values of a slab's state through all its pieces.
struct Chain {
  using Quad = Vector<float, 4>;
  static constexpr int threads = 128;
  static constexpr int batch = 16;  // Pieces whose loads are in flight at once.

  Schedule schedule;
  Workspace workspace;
  int state_quads;

  [[nodiscard]] TEGULA_HOST_DEVICE int slabs() const { return schedule.split_units * schedule.width; }
  [[nodiscard]] int blocks() const { return slabs() * (state_quads / threads); }

  TEGULA_DEVICE void operator()() const {
    const int slab = block_index() % slabs();
    const int quad = block_index() / slabs() * threads + thread_index();
    allow_next_grid();
    wait_for_previous_grid();
    if (slab % schedule.width >= schedule.unit(schedule.whole_units + slab / schedule.width).slabs) return;

    const auto place = [&](int piece) {
      return reinterpret_cast<Quad*>(workspace.states) + (int64_t{piece} * slabs() + slab) * state_quads + quad;
    };
    Quad state = {};
    int segment_end = schedule.segment_pieces - 1;
    for (int first = 0; first < schedule.unit_pieces(); first += batch) {
      Summary summaries[batch];
      Quad added[batch];
      TEGULA_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i >= schedule.unit_pieces()) continue;
        summaries[i] = load_global(workspace.summaries + (first + i) * slabs() + slab);
        added[i] = load_global(place(first + i));
      }
      TEGULA_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i >= schedule.unit_pieces()) return;
        TEGULA_UNROLL
        for (int k = 0; k < 4; ++k) {
          state[k] = summaries[i].opens_sequence != 0 ? added[i][k] : state[k] * summaries[i].decay + added[i][k];
        }
        if (first + i < segment_end) continue;
        store_global(place(first + i), state);
        segment_end += schedule.segment_pieces;
      }
    }
  }
};

}  // namespace tegula::ssd::sm90
