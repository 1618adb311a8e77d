#include "layout/boxes.h"

#include <bit>
#include <cstdlib>
#include <numeric>

namespace tegula::layout {
namespace {

constexpr int chunk = Boxes::chunk;

using PerAxis = std::array<int64_t, Tensor::max_rank + 1>;

/// A box as it lies in shared memory.
struct Staging {
  PerAxis strides{};  ///< Their magnitudes.
  int span_axes = 0;  ///< How many axes, in the source's order, make up a span.
  int64_t span_bytes = 0;
  int64_t bytes = 0;
};

class Planner {
 public:
  explicit Planner(const Copy& copy) : copy_(copy) {
    extent_.fill(1);
    const auto order = std::span(by_source_).first(copy.rank);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int axis) { return std::pair(std::abs(copy.axis[axis].from), axis); });
  }

  Boxes plan(const DeviceInfo& device) {
    // Small tensors get small boxes, so that every multiprocessor has several.
    const int64_t most = 32768 / (copy_.from_size + copy_.to_size);
    grow(std::clamp<int64_t>(copy_.elements() / (int64_t{3} * device.multiprocessors), 2048, most));
    grown_ = extent_;
    for (int axis = 0; axis < copy_.rank; ++axis) balance(axis, 0);
    const int seam_axis = overlap_runs();

    Boxes boxes;
    add_cuts(boxes, seam_axis);
    const Staging staging = stage(extent_, spans_are_aligned());
    add_spans(boxes, staging);
    add_runs(boxes, staging);
    boxes.shared_bytes = boxes.padded(static_cast<int>(round_up(staging.bytes, chunk) + chunk));
    return boxes;
  }

 private:
  /// The elements that are neighbours in one tensor, and the axis that would make them more, or -1.
  struct Stretch {
    int64_t length = 1;
    int axes = 0;
    int next = -1;
  };

  [[nodiscard]] bool is_whole(int axis) const { return extent_[axis] == copy_.axis[axis].size; }

  // Gaps of less than a sector cost nothing to read.
  static bool joins_span(int64_t stride, int64_t span_bytes) { return std::abs(stride) < span_bytes + Boxes::sector; }

  [[nodiscard]] Stretch target_run() const {
    Stretch run;
    for (int axis = 0; axis < copy_.rank && copy_.axis[axis].to == run.length * copy_.to_size; ++axis) {
      run = {run.length * extent_[axis], axis + 1, is_whole(axis) ? -1 : axis};
      if (run.next >= 0) break;
    }
    return run;
  }

  [[nodiscard]] Stretch source_span() const {
    Stretch span;
    const int axes = stage(extent_, false).span_axes;
    while (span.axes < axes && span.next < 0) {
      const int axis = by_source_[span.axes];
      span = {span.length * extent_[axis], span.axes + 1, is_whole(axis) ? -1 : axis};
    }
    return span;
  }

  [[nodiscard]] Staging stage(const PerAxis& extent, bool aligned) const {
    Staging staging{.span_bytes = copy_.from_size, .bytes = copy_.from_size};
    for (int i = 0; i < copy_.rank; ++i) {
      const int axis = by_source_[i];
      int64_t stride = std::abs(copy_.axis[axis].from);
      const bool joins = i == staging.span_axes && joins_span(stride, staging.span_bytes);
      if (!joins) {
        // Two spans must not share a chunk.
        const int64_t least = staging.bytes + (aligned ? 0 : chunk - 1);
        stride = least + ((stride - least) & (chunk - 1));
      }
      staging.strides[axis] = stride;
      staging.bytes += (extent[axis] - 1) * stride;
      if (!joins) continue;
      staging.span_axes = i + 1;
      staging.span_bytes = staging.bytes;
    }
    return staging;
  }

  /// The axis that lengthens the shorter of the span and the run; else the first that is not whole; else -1.
  [[nodiscard]] int axis_to_grow() const {
    const Stretch run = target_run();
    const Stretch span = source_span();
    const bool span_is_shorter = span.length * copy_.from_size < run.length * copy_.to_size;
    if (span.next >= 0 && (run.next < 0 || span_is_shorter)) return span.next;
    for (int axis = 0; axis < copy_.rank; ++axis) {
      if (!is_whole(axis)) return axis;
    }
    return -1;
  }

  void grow(int64_t volume) {
    constexpr int64_t most_bytes = 40 * 1024;
    for (int axis = axis_to_grow(); axis >= 0; axis = axis_to_grow()) {
      PerAxis larger = extent_;
      larger[axis] = copy_.axis[axis].size <= 3 * extent_[axis] ? copy_.axis[axis].size : 2 * extent_[axis];
      const int64_t elements = std::reduce(larger.begin(), larger.end(), int64_t{1}, std::multiplies());
      if (elements > volume * 3 / 2 || stage(larger, false).bytes > most_bytes) return;
      extent_ = larger;
    }
  }

  /// Shortens the boxes along an axis as far as their number allows, so that the last one repeats little.
  void balance(int axis, int64_t overlap) {
    const int64_t length = copy_.axis[axis].size - overlap;
    const int64_t boxes = ceil_div(length, grown_[axis]);
    const int64_t multiple = std::clamp<int64_t>(grown_[axis] / 4, 1, chunk);
    step_[axis] = boxes == 1 ? length : round_up(ceil_div(length, boxes), multiple);
    extent_[axis] = step_[axis] + overlap;
  }

  /// Makes boxes overlap by a sector if their runs are misaligned, and long enough. Returns the axis, or -1.
  int overlap_runs() {
    const Stretch run = target_run();
    if (run.next < 0 || runs_are_aligned()) return -1;
    const int64_t overlap = ceil_div(Boxes::sector, copy_.axis[run.next].to);
    if (4 * overlap > grown_[run.next]) return -1;
    balance(run.next, overlap);
    return run.next;
  }

  /// The bits of every offset at which a box starts along an axis; if the axis is not `inside` a run or span, of every
  /// index.
  [[nodiscard]] int64_t start_bits(int axis, int64_t stride, bool inside) const {
    if (!inside) return stride;
    return is_whole(axis) ? 0 : step_[axis] * stride | (copy_.axis[axis].size - extent_[axis]) * stride;
  }

  [[nodiscard]] bool runs_are_aligned() const {
    const int run_axes = target_run().axes;
    int64_t bits = address_of(copy_.target);
    for (int axis = 0; axis < copy_.rank; ++axis) bits |= start_bits(axis, copy_.axis[axis].to, axis < run_axes);
    return bits % chunk == 0;
  }

  [[nodiscard]] bool spans_are_aligned() const {
    const int span_axes = stage(extent_, false).span_axes;
    int64_t bits = address_of(copy_.source.origin) + lowest();
    for (int i = 0; i < copy_.rank; ++i)
      bits |= start_bits(by_source_[i], copy_.axis[by_source_[i]].from, i < span_axes);
    return bits % chunk == 0;
  }

  [[nodiscard]] int64_t lowest() const {
    int64_t offset = 0;
    for (int axis = 0; axis < copy_.rank; ++axis)
      offset += (extent_[axis] - 1) * std::min<int64_t>(copy_.axis[axis].from, 0);
    return offset;
  }

  void add_cuts(Boxes& boxes, int seam_axis) const {
    for (int axis = 0; axis < copy_.rank; ++axis) {
      if (is_whole(axis)) continue;
      const auto [size, from, to] = copy_.axis[axis];
      const int64_t count = ceil_div(size - extent_[axis], step_[axis]) + 1;
      if (axis == seam_axis) {
        boxes.seam = boxes.cuts;
        boxes.seam_step = static_cast<int>(step_[axis] * to / copy_.to_size);
      }
      boxes.cut[boxes.cuts++] = {Divider(count), static_cast<int>(step_[axis]), size - extent_[axis], from, to};
      boxes.count *= count;
    }
  }

  void add_spans(Boxes& boxes, const Staging& staging) const {
    boxes.lowest = lowest();
    boxes.span_bytes = static_cast<int>(staging.span_bytes);
    boxes.span_chunks =
        Divider(ceil_div(staging.span_bytes + (spans_are_aligned() ? 0 : chunk - copy_.from_size), chunk));
    for (int i = staging.span_axes; i < copy_.rank; ++i) {
      const int axis = by_source_[i];
      boxes.spans.append(extent_[axis], {std::abs(copy_.axis[axis].from), staging.strides[axis]});
    }
    boxes.reach = boxes.spans(static_cast<int>(boxes.spans.count) - 1)[0] + staging.span_bytes;
  }

  void add_runs(Boxes& boxes, const Staging& staging) const {
    const Stretch run = target_run();
    for (int axis = 0; axis < copy_.rank; ++axis) {
      int64_t stride = staging.strides[axis];
      if (copy_.axis[axis].from < 0) {
        boxes.first_place += static_cast<int>((extent_[axis] - 1) * stride);
        stride = -stride;
      }
      if (axis < run.axes) {
        boxes.places.append(extent_[axis], {stride});
      } else {
        boxes.runs.append(extent_[axis], {copy_.axis[axis].to, stride});
      }
    }

    // Eight chunks of each of a few runs fill cache lines, and meet the fewest banks twice. Short runs get smaller
    // teams, so that a thread has two chunks for the work of finding its run.
    const int64_t chunks = ceil_div(run.length * copy_.to_size, chunk);
    boxes.team_shift = chunks >= 16 ? 3 : chunks >= 8 ? 2 : chunks >= 2 ? 1 : 0;
    const int64_t team = int64_t{1} << boxes.team_shift;
    const int64_t teams_in_run =
        std::clamp<int64_t>(Boxes::threads / (team * boxes.runs.count), 1, ceil_div(chunks, team));
    boxes.teams = static_cast<int>(teams_in_run * boxes.runs.count);
    boxes.run_count = Divider(boxes.runs.count);
    boxes.turn = static_cast<int>(teams_in_run * team);

    // Threads that lie an odd number of chunks apart already read different banks.
    const int64_t apart = std::abs(boxes.places(chunk / copy_.to_size)[0]);
    if (apart != 0 && apart % (2 * chunk) == 0)
      boxes.skip_shift = std::max(7, std::countr_zero(static_cast<uint64_t>(apart)));
  }

  const Copy& copy_;
  std::array<int, Tensor::max_rank + 1> by_source_{};  ///< The axes, by the size of their strides in the source.
  PerAxis extent_{};
  PerAxis grown_{};  ///< The extents before they were balanced.
  PerAxis step_{};
};

}  // namespace

Boxes plan_boxes(const Copy& copy, const DeviceInfo& device) { return Planner(copy).plan(device); }

}  // namespace tegula::layout
