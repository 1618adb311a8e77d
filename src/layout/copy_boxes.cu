// Any copy: a block brings one box into shared memory as it lies in the source, and gathers the target's chunks from
// there. Global memory sees wide, aligned accesses whatever the sizes, strides and alignment. See boxes.h.
#include "layout/boxes.h"
#include "layout/gpu.h"

namespace tegula::layout {
namespace {

constexpr int chunk = Boxes::chunk;

struct Box {
  const std::byte* lowest;
  std::byte* target;
  bool starts_runs = true;  ///< False if the box before it along the seam writes the first part of each run.
  bool ends_runs = true;
};

TEGULA_DEVICE Box locate(const Boxes& boxes, const std::byte* source, std::byte* target) {
  Box box{source + boxes.lowest, target};
  int rest = tile::block_index();
  TEGULA_NO_UNROLL
  for (int i = 0; i < boxes.cuts; ++i) {
    const Boxes::Cut& cut = boxes.cut[i];
    const auto [outer, index] = cut.boxes.divide(rest);
    const bool is_last = index == cut.boxes.divisor() - 1;
    const int64_t start = is_last ? cut.last_start : int64_t{index} * cut.step;
    box.lowest += start * cut.from;
    box.target += start * cut.to;
    if (i == boxes.seam) {
      box.starts_runs = index == 0;
      box.ends_runs = is_last;
    }
    rest = outer;
  }
  return box;
}

/// Calls `visit(place, source)` for each of this thread's chunks of the box's spans.
template <class Visit>
TEGULA_DEVICE void for_each_chunk(const Boxes& boxes, const Box& box, Visit visit) {
  const tile::Shared stage = tile::shared_memory();
  const int phase = tile::misalignment(box.lowest, chunk);
  const int chunks = static_cast<int>(boxes.spans.count) * boxes.span_chunks.divisor();
  TEGULA_NO_UNROLL
  for (int own = tile::thread_index(); own < chunks; own += Boxes::threads) {
    const auto [span, index] = boxes.span_chunks.divide(own);
    const auto offsets = boxes.spans(span);
    const int start = phase + static_cast<int>(offsets[1]);
    const int into_span = index * chunk - (start & (chunk - 1));
    if (into_span < boxes.span_bytes)
      visit(stage + boxes.padded(start + into_span), box.lowest + offsets[0] + into_span);
  }
}

TEGULA_DEVICE void load_box(const Boxes& boxes, const Box& box, tile::Extent extent) {
  if (box.lowest - chunk >= extent.begin && box.lowest + boxes.reach + chunk <= extent.end) {
    for_each_chunk(boxes, box,
                   [](tile::Shared place, const std::byte* source) { tile::copy_async<chunk, 256>(place, source); });
    return;
  }

  // A chunk may stick out at either end of the tensor.
  for_each_chunk(boxes, box, [&](tile::Shared place, const std::byte* source) {
    if (source >= extent.begin && source + chunk <= extent.end) {
      tile::copy_async<chunk>(place, source);
      return;
    }
    tile::store_shared(place, tile::join_elements<1, chunk>([&](int i) {
                         const bool inside = source + i >= extent.begin && source + i < extent.end;
                         return inside ? tile::load_global(reinterpret_cast<const uint8_t*>(source + i)) : uint8_t{};
                       }));
  });
}

template <int From, int To>
struct CopyBoxes {
  static constexpr int threads = Boxes::threads;
  static constexpr int blocks_per_multiprocessor = To == 1 ? 4 : 5;  // Sixteen addresses need more registers.
  static constexpr int piece = chunk / To;

  const std::byte* source;
  std::byte* target;
  tile::Extent extent;
  Conversion<From, To> convert;
  Boxes boxes;
  int first_wave;  ///< The blocks that can start while the grid before this one drains.

  /// The elements from `first` on of the run that starts at `start` in shared memory. Those past `last` repeat it.
  [[nodiscard]] TEGULA_DEVICE Packet<piece * From> gather(int start, int first, int last) const {
    int places[piece];
    TEGULA_UNROLL
    for (int i = 0; i < piece; ++i)
      places[i] = start + std::min(first + i, last) * static_cast<int>(boxes.places.first[0]);
    TEGULA_NO_UNROLL
    for (int axis = 0; axis < boxes.places.wraps; ++axis) {
      const auto& wrap = boxes.places.wrap[axis];
      TEGULA_UNROLL
      for (int i = 0; i < piece; ++i) {
        places[i] += wrap.period.quotient(std::min(first + i, last)) * static_cast<int>(wrap.correction[0]);
      }
    }
    return tile::join_elements<From, piece>([&](int i) {
      return tile::load_shared<tile::Unsigned<From>>(tile::shared_memory() + boxes.padded(places[i]));
    });
  }

  /// Elements from an address up to the next sector boundary.
  TEGULA_DEVICE static int to_sector(const std::byte* address) {
    return (-tile::misalignment(address, Boxes::sector) & (Boxes::sector - 1)) / To;
  }

  /// A thread's share of the elements of one run.
  struct Share {
    std::byte* run;
    int start;  ///< Of the run in shared memory.
    int low;    ///< This box writes the elements from `low` up to `high`.
    int high;
    int first;  ///< The thread's first chunk, which is aligned in the target and so may start below `low`.
  };

  [[nodiscard]] TEGULA_DEVICE Share share_of(const Box& box, int team) const {
    const auto [rank, index] = boxes.run_count.divide(team);
    const auto offsets = boxes.runs(index);
    std::byte* run = box.target + offsets[0];
    const int low = box.starts_runs ? 0 : to_sector(run);
    const int high =
        box.ends_runs ? static_cast<int>(boxes.places.count) : boxes.seam_step + to_sector(run + boxes.seam_step * To);
    const int own = (rank << boxes.team_shift) + (tile::thread_index() & ((1 << boxes.team_shift) - 1));
    return {.run = run,
            .start = tile::misalignment(box.lowest, chunk) + boxes.first_place + static_cast<int>(offsets[1]),
            .low = low,
            .high = high,
            .first = low - tile::misalignment(run + low * To, chunk) / To + own * piece};
  }

  TEGULA_DEVICE void store(const Share& share) const {
    TEGULA_NO_UNROLL
    for (int aligned = share.first; aligned < share.high; aligned += boxes.turn * piece) {
      const int begin = std::max(aligned, share.low);
      const int end = std::min(aligned + piece, share.high);
      tile::store_packet<To>(share.run + begin * To, convert(gather(share.start, begin, end - 1)), (end - begin) * To);
    }
  }

  TEGULA_DEVICE void operator()() const {
    const Box box = locate(boxes, source, target);
    if (tile::block_index() < first_wave) {
      // L2 is coherent, so this is safe whatever that grid still writes.
      for_each_chunk(boxes, box,
                     [](tile::Shared /*place*/, const std::byte* address) { tile::prefetch_global(address); });
    }
    follow_previous_grid();
    load_box(boxes, box, extent);
    tile::commit_copies();

    // The first share is worked out while the box is on its way.
    int team = tile::thread_index() >> boxes.team_shift;
    Share share = share_of(box, team);
    tile::wait_copies();
    tile::sync_block();
    TEGULA_NO_UNROLL
    while (team < boxes.teams) {
      store(share);
      team += threads >> boxes.team_shift;
      if (team < boxes.teams) share = share_of(box, team);
    }
  }
};

void run(const Copy& copy, const Resources& resources) {
  const Boxes boxes = plan_boxes(copy, resources.device);
  with_sizes(copy, [&]<int From, int To>() {
    using Body = CopyBoxes<From, To>;
    const int first_wave = Body::blocks_per_multiprocessor * resources.device.multiprocessors;
    launch(Body{copy.source.origin, copy.target, extent_of(copy.source), {copy.from, copy.to}, boxes, first_wave},
           boxes.count, boxes.shared_bytes, resources);
  });
}

}  // namespace

const Kernel<Copy> copy_boxes{.name = "boxes", .device = DeviceKind::gpu, .run = run};

}  // namespace tegula::layout
