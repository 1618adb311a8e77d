// The two value groups of the Hopper kernel. Each sums the weighted values for half of the columns, and writes them.
#pragma once

#include "mla/sm90_layout.h"

namespace tegula::mla::sm90 {

template <class Loop>
class Summer {
  using T = typename Loop::T;
  using Slice = typename Loop::Slice;
  static constexpr int slices = Loop::half / Loop::slice_columns;
  using Sums = Slice[slices];
  using PerQuery = typename Loop::PerQuery;

 public:
  TEGULA_DEVICE Summer(const Split& split, int side, bool paired) : split_(split), side_(side), paired_(paired) {}

  TEGULA_DEVICE void run() {
    for (;; at_.next_piece()) {
      Loop::opened().wait(at_.piece);
      int tiles = uniform(current_piece().tiles);
      if (tiles == 0) return;
      if constexpr (Loop::wide) {  // The queries' step.
        Loop::weighed(left).wait(at_.left);
        release(Loop::released(left)[at_.left]);
        at_.next_left(Loop::wide);
      }
      if (side_ == left) place_rows();

      Sums sums;
      for_each_sum(sums, [](auto, float& sum) { sum = 0; });
      TEGULA_NO_UNROLL
      while (true) {
        add_step(sums);
        if (--tiles == 0) break;
        end_step();
      }
      write(sums);
      end_step();
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Piece current_piece() const { return load_record<Piece>(Loop::piece(at_.piece)); }

  TEGULA_DEVICE void place_rows() const {
    const Problem& problem = split_.problem;
    const Piece piece = current_piece();
    const int row = group_thread();
    if (row < piece.rows) {
      const Place place = split_.place(piece, row);
      const auto [request, query, head] = place;
      const int slot = split_.link_row(piece, row, place);
      Ending ending{problem.out.at<T>(request, query, head), nullptr, slot, problem.sink(head), {}};
      if (slot < 0 && problem.lse) ending.lse = problem.lse.at<float>(request, query, head);
      if (slot >= split_.partials.rows) ending.target = split_.partials.values(slot);
      store_record(Loop::ending(at_.piece, row), ending);
    }
    Loop::placed()[at_.piece].arrive_warp();
  }

  /// This group's half of the step's latent part.
  [[nodiscard]] TEGULA_DEVICE SharedTile<T, tile_keys, Loop::half> values() const {
    return {side_ == left ? Loop::left_stage(at_.left).base : Loop::right_stage(at_.right).base};
  }

  TEGULA_DEVICE void release(Barrier released) const {
    sync_warp();
    if (lane_index() >= 2) return;
    if (paired_) {
      released.release_in_block(lane_index());
    } else {
      released.arrive();
    }
  }

  TEGULA_DEVICE void end_step() {
    if (side_ == right) release(Loop::released(right)[at_.right]);
    release(Loop::released(left)[at_.left]);
    at_.next_left(Loop::wide);
    at_.next_right();
  }

  template <class Visit>
  TEGULA_DEVICE static void for_each_sum(Sums& sums, Visit visit) {
    TEGULA_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      Loop::for_each_element(sums[slice], [&](auto row, auto, float& sum) { visit(row, sum); });
    }
  }

  TEGULA_DEVICE void add_step(Sums& sums) const {
    const auto own_values = values();
    const auto weights = Loop::weights(at_.left);
    Loop::weighed(side_).wait(side_ == left ? at_.left : at_.right);
    PerQuery factors;
    load(factors, Loop::factors(at_.left));
    fence_shared_for_async();  // For the weights: the score group has no time for it.
    rescale(sums, factors);
    TEGULA_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      const auto part = own_values.template part<tile_keys, Loop::slice_columns>(0, slice * Loop::slice_columns);
      if constexpr (Loop::wide) {
        start_product(sums[slice], weights, part);
      } else {
        start_product(sums[slice], transposed(part), weights);
      }
    }
    commit_products();
    static_assert(slices <= 2);
    wait_products(sums[0], sums[slices - 1]);
  }

  TEGULA_DEVICE static void rescale(Sums& sums, PerQuery& factors) {
    bool moved = false;
    for_each(factors, [&](auto, float factor) { moved |= factor != 1; });
    if (ballot(moved) != 0) for_each_sum(sums, [&](auto row, float& sum) { sum *= factors[row]; });
  }

  /// Writes a piece's rows, by way of this group's half of the last stage.
  TEGULA_DEVICE void write(Sums& sums) const {
    const Piece piece = current_piece();

    if (uniform(piece.is_whole() ? 1 : 0) != 0) {
      Loop::ended().wait(at_.piece);
      PerQuery factors;
      for_each(factors, [&](auto row, float& factor) {
        factor = load_shared<float>(Loop::ending(at_.piece, row, offsetof(Ending, softmax)));
      });
      stage_rows<T>(sums, factors);
    } else {
      stage_part(sums, piece.rows);
    }
    sync_group(side_);

    constexpr int run = 16 / sizeof(T);
    constexpr int row_threads = Loop::half / run;
    const int column = group_thread() % row_threads * run;
    TEGULA_UNROLL
    for (int first = 0; first < Loop::rows; first += warpgroup_size / row_threads) {
      const int row = first + group_thread() / row_threads;
      const auto found = load_shared<Vector<T, run>>(values().at(row, column));
      T* target = load_shared<T*>(Loop::ending(at_.piece, row, offsetof(Ending, target)));
      if (row < piece.rows)
        store_global(reinterpret_cast<Vector<T, run>*>(target + side_ * Loop::half + column), found);
    }
    Loop::ended().wait(at_.piece);  // The score group is done with the piece's record.
  }

  TEGULA_DEVICE void stage_part(Sums& sums, int rows) const {
    PerQuery peaks;
    fill(peaks, 1e-30F);
    for_each_sum(sums, [&](auto row, float sum) { peaks[row] = fmaxf(peaks[row], fabsf(sum)); });
    Loop::reduce(peaks, Max{}, side_, max_left_stages + side_);
    PerQuery factors;
    for_each(factors, [&](auto row, float& factor) { factor = quick_divide(Partials::peak, peaks[row]); });
    stage_rows<f16>(sums, factors);

    Loop::placed().wait(at_.piece);
    if (!Loop::speaks_for_rows()) return;
    for_each(peaks, [&](auto row, float peak) {
      const int slot = load_shared<int>(Loop::ending(at_.piece, row, offsetof(Ending, slot)));
      if (row < rows) split_.partials.headers[slot].scales[side_] = peak / Partials::peak;
    });
  }

  template <class Stored>
  TEGULA_DEVICE void stage_rows(Sums& sums, const PerQuery& factors) const {
    sync_group(side_);  // Every warp has read the values that are overwritten.
    const SharedTile<Stored, Loop::rows, Loop::half, 128, tile_keys> rows{values().base};
    for_each_sum(sums, [&](auto row, float& sum) { sum *= factors[row]; });
    TEGULA_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      Operand<Stored, Slice::rows, Slice::columns, warpgroup_warps> rounded;
      convert(rounded, sums[slice]);
      if constexpr (Loop::wide) {
        store(rows, rounded, 0, slice * Loop::slice_columns);
      } else {
        store(transposed(rows), rounded);
      }
    }
    fence_shared_for_async();  // TMA writes here next.
  }

  const Split& split_;
  int side_;
  bool paired_;
  Position at_;
};

}  // namespace tegula::mla::sm90
