// What the value groups do around their products, in every format: place the rows, rescale sums, and ready them for
// writing. `sums` is an array of accumulators.
#pragma once

#include "mla/sm90/rows.h"

namespace tegula::mla::sm90 {

template <class Loop>
struct Summing {
  using PerQuery = typename Loop::PerQuery;

  /// Calls `visit(query row, sum)` for this lane's sums.
  template <class Sums, class Visit>
  TEGULA_DEVICE static void for_each_sum(Sums& sums, Visit visit) {
    TEGULA_UNROLL
    for (auto& slice : sums) Loop::for_each_element(slice, [&](auto row, auto, float& sum) { visit(row, sum); });
  }

  template <class Sums>
  TEGULA_DEVICE static void clear(Sums& sums) {
    for_each_sum(sums, [](auto, float& sum) { sum = 0; });
  }

  /// The left group does this.
  TEGULA_DEVICE static void place_rows(const Split& split, Cursor at) {
    const Problem& problem = split.problem;
    const Piece piece = Loop::piece(at);
    const int row = group_thread();
    if (row < piece.rows) {
      const Place place = split.place(piece, row);
      const auto [request, query, head] = place;
      const int slot = split.link_row(piece, row, place);
      Ending ending{problem.out.at<uint16_t>(request, query, head), nullptr, slot, problem.sink(head), 0};
      if (slot < 0 && problem.lse) ending.lse = problem.lse.at<float>(request, query, head);
      if (slot >= split.partials.rows) ending.target = split.partials.values(slot);
      store_record(Loop::ending(at, row), ending);
    }
    Loop::placed()[at].arrive_warp();
  }

  /// Once a step is weighed: readies its weights for the tensor cores, which the score group has no time for, and
  /// rescales the sums. In a wide loop, a warp has the same rows as its twin in the score group.
  template <class Sums>
  TEGULA_DEVICE static void begin_step(Cursor step, Sums& sums) {
    const bool moved = load_shared<uint8_t>(Loop::moved(step, Loop::wide ? group_thread() / warp_size : 0)) != 0;
    fence_shared_for_async();
    if (!moved) return;
    const SharedArray<float> factors = Loop::factors(step);
    for_each_sum(sums, [&](int row, float& sum) { sum *= factors.load(row); });
  }

  /// Waits for all products.
  template <class Slice, int Count>
  TEGULA_DEVICE static void wait(Slice (&sums)[Count]) {
    if constexpr (Count == 4) {
      wait_products(sums[0], sums[1], sums[2], sums[3]);
    } else {
      static_assert(Count <= 2);
      wait_products(sums[0], sums[Count - 1]);
    }
  }

  /// Scales the sums to what is stored, and returns whether that is the output. Otherwise it is a part, in float16,
  /// and `write_scales` follows a barrier of the group.
  template <class Sums>
  TEGULA_DEVICE static bool normalize(Cursor at, int side, Sums& sums) {
    const bool whole = uniform(Loop::piece(at).is_whole() ? 1 : 0) != 0;
    PerQuery factors;
    if (whole) {
      Loop::ended().wait(at);
      for_each(factors, [&](auto row, float& factor) {
        factor = load_shared<float>(Loop::ending(at, row, offsetof(Ending, normalizer)));
      });
    } else {
      fill(factors, 1e-30F);
      for_each_sum(sums, [&](auto row, float sum) { factors[row] = fmaxf(factors[row], fabsf(sum)); });
      const SharedArray<float> chosen = Loop::part_factors(side);
      Loop::find_largest(factors, side,
                         [&](int row, float peak) { chosen.store(row, quick_divide(Partials::peak, peak)); });
      load(factors, chosen);
      Loop::placed().wait(at);
    }
    for_each_sum(sums, [&](auto row, float& sum) { sum *= factors[row]; });
    return whole;
  }

  /// A warp takes the rows that it has in a wide loop.
  TEGULA_DEVICE static void write_scales(const Split& split, Cursor at, int side) {
    const int row = group_thread() / warp_size * Lanes::strip_rows + lane_index();
    if (lane_index() >= Lanes::strip_rows || row >= Loop::piece(at).rows) return;
    const int slot = load_shared<int>(Loop::ending(at, row, offsetof(Ending, slot)));
    split.partials.headers[slot].scales[side] = quick_divide(1, Loop::part_factors(side).load(row));
  }

  /// Stores a run of a row's columns.
  template <class Run>
  TEGULA_DEVICE static void write(Cursor at, int rows, int row, int column, const Run& run) {
    auto* target = load_shared<uint16_t*>(Loop::ending(at, row, offsetof(Ending, target)));
    if (row < rows) store_global(reinterpret_cast<Run*>(target + column), run);
  }

  TEGULA_DEVICE static void close(Cursor at) {
    Loop::ended().wait(at);  // The score group is done with the piece's record.
    Loop::closed()[at].arrive_warp();
  }
};

}  // namespace tegula::mla::sm90
