// How the general copy cuts a tensor into boxes of one shape, and lays each out in shared memory.
//
// A box has as many axes as it takes to be long in both tensors. It is read in spans of the source, and written in
// runs of the target, both by aligned chunks of 16 bytes. Its strides in shared memory equal those of the source
// modulo 16, so chunks land aligned, and an element's place is still linear in its indices.
//
// No box is cut short: the last along an axis moves back until it fits, and repeats some of its neighbour's stores.
#pragma once

#include "layout/offsets.h"
#include "layout/problem.h"

namespace tegula::layout {

struct Boxes {
  static constexpr int threads = 256;
  static constexpr int chunk = 16;
  static constexpr int sector = 32;

  /// An axis that has several boxes.
  struct Cut {
    Divider boxes;
    int step;
    int64_t last_start;
    int64_t from;
    int64_t to;
  };

  int64_t count = 1;
  int cuts = 0;
  Cut cut[Tensor::max_rank + 1]{};

  /// Where runs are misaligned, boxes overlap along this cut, and hand over at the first sector boundary that is
  /// `seam_step` elements or more into a run. So only the ends of the tensor's own rows need narrow stores.
  int seam = -1;
  int seam_step = 0;

  int64_t lowest = 0;  ///< A box's lowest address in the source, from its element of index 0.
  int64_t reach = 0;   ///< From there to past its highest.
  int span_bytes = 0;
  Divider span_chunks;
  Offsets<2> spans;  ///< In the source and in shared memory, from the lowest.

  int first_place = 0;  ///< Of the element of index 0 in shared memory, from the lowest.
  Offsets<1> places;    ///< Of a run's elements in shared memory. Their count is the run's length.
  Offsets<2> runs;      ///< In the target and in shared memory.

  /// A team of neighbouring threads stays with one run. If there are few runs, several teams take turns along each.
  int team_shift = 0;
  int teams = 0;
  Divider run_count;
  int turn = 0;  ///< Chunks from one of a thread's to its next.

  /// Shared memory skips a chunk every 2^skip_shift bytes, which spreads neighbouring threads over the banks.
  int skip_shift = 30;
  int shared_bytes = 0;

  [[nodiscard]] TEGULA_HOST_DEVICE int padded(int place) const { return place + (place >> skip_shift) * chunk; }
};

Boxes plan_boxes(const Copy& copy, const DeviceInfo& device);

}  // namespace tegula::layout
