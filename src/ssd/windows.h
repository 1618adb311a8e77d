// With too few heads to fill the GPU, the portable scans cut rows into windows and make two passes. The first finishes
// whatever starts in a window, and hands on the state at the window's end. The second does the tokens that go on from
// an earlier window, and all of the last one. So a sequence's initial state is always read before another block
// overwrites it.
#pragma once

#include "tegula/math/integer.h"

#include "ssd/split.h"
#include "ssd/warp_search.h"

namespace tegula::ssd {

struct Windows {
  int count = 1;
  int first_length = 0;
  int length = 0;  ///< Of the others. The last ends with the row.

  /// Each pass leaves one window out.
  [[nodiscard]] TEGULA_HOST_DEVICE int per_pass() const { return larger(1, count - 1); }
  [[nodiscard]] TEGULA_HOST_DEVICE int first_of_pass(bool first_pass) const { return first_pass || count == 1 ? 0 : 1; }
  [[nodiscard]] TEGULA_HOST_DEVICE int begin(int window) const {
    return window == 0 ? 0 : first_length + (window - 1) * length;
  }
};

/// What a window did to the state that it was given.
struct alignas(8) Handover {
  float log2_decay;
  int replaced;  ///< A sequence starts in the window.
};

/// Takes a strand, which is some channels of one head and their state, through a window of its row. `handovers` are
/// those of the strand's windows. A strand has these members:
///
///   read_pool(slot), write_pool(pool, slot)
///   take_over(first, end, handovers)    adds up the states that those windows handed on
///   advance(begin, end, with_output)    takes the state through some tokens, and gives log2 of their decay
template <class Strand>
TEGULA_DEVICE Handover scan_window(Strand& strand, const Problem& p, int row, Windows windows, int window,
                                   bool first_pass, const Handover* handovers) {
  const bool last = window == windows.count - 1;
  Runs<WarpSearch> runs(p, row, windows.begin(window), last ? p.length : windows.begin(window + 1));
  bool replaced = false;
  double log2_decay = 0;
  for (bool started = false; !runs.done(); started = true) {
    const Run run = runs.next();
    if (run.opens && !first_pass && !last) break;
    if (run.opens || (!started && first_pass)) {
      strand.read_pool(run.initial_slot);
    } else if (!started) {
      // Nothing from before the sequence's start is read: even times zero, it could be NaN.
      const auto opens = [&](int back) { return tile::load_global(handovers + window - 1 - back).replaced != 0; };
      strand.take_over(window - 1 - WarpSearch{}(0, window - 1, opens), window, handovers);
    }
    replaced |= run.opens;
    const bool exact = replaced || !first_pass;
    if (!exact && !run.outlasts) continue;
    log2_decay += strand.advance(run.begin, run.end, exact);
    TEGULA_NO_UNROLL
    for (int pool = 0; exact && pool < 2; ++pool) {
      const int slot = pool == 0 ? run.saved_slot : run.final_slot;
      if (slot != no_slot) strand.write_pool(pool == 0 ? p.saved : p.final, slot);
    }
  }
  return {.log2_decay = static_cast<float>(log2_decay), .replaced = replaced};
}

}  // namespace tegula::ssd
