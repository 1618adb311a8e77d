// The two value groups for a 16-bit cache. Each sums the weighted values for half of the columns, and writes them.
#pragma once

#include "mla/sm90/plain_layout.h"
#include "mla/sm90/summing.h"

namespace tegula::mla::sm90::plain {

template <class Loop>
class Summer : Summing<Loop> {
  using T = typename Loop::T;
  using Slice = typename Loop::Slice;
  static constexpr int slices = Loop::half / Loop::slice_columns;
  using Sums = Slice[slices];

 public:
  TEGULA_DEVICE Summer(const Split& split, int side, bool paired) : split_(split), side_(side), paired_(paired) {}

  TEGULA_DEVICE void run() {
    Loop::for_each_piece(piece_, [&](int tiles) {
      if constexpr (Loop::wide) {  // The queries' step.
        Loop::weighed().wait(at_.left);
        hold_back();  // synccheck wants a wait for every phase of a barrier.
        tell_started();
        Loop::release(Loop::released(left)[at_.left], paired_);
        at_.next_left(Loop::wide);
      }
      if (side_ == left) Summer::place_rows(split_, piece_);

      Sums sums;
      Summer::clear(sums);
      TEGULA_NO_UNROLL
      while (true) {
        add_step(sums);
        if (--tiles == 0) break;
        end_step();
      }
      write_rows(sums);
      end_step();
      Summer::close(piece_);
    });
  }

 private:
  /// A wide loop's products wait for the softmax of the next step. The right one goes first, as its ring is shorter.
  TEGULA_DEVICE void hold_back() const {
    if (side_ == left || Loop::both_hold_back)
      (side_ == left && Loop::both_hold_back ? Loop::started() : Loop::due()).wait(at_.left);
  }

  TEGULA_DEVICE void tell_started() const {
    if (Loop::both_hold_back && side_ == right) Loop::started()[at_.left].arrive_warp();
  }

  /// This group's half of the step's latent part.
  [[nodiscard]] TEGULA_DEVICE SharedTile<T, tile_keys, Loop::half> values() const {
    return {side_ == left ? Loop::left_stage(at_.left).base : Loop::right_stage(at_.right).base};
  }

  TEGULA_DEVICE void end_step() {
    if (side_ == right) Loop::release(Loop::released(right)[at_.right], paired_);
    Loop::release(Loop::released(left)[at_.left], paired_);
    at_.next_left(Loop::wide);
    at_.next_right();
  }

  TEGULA_DEVICE void add_step(Sums& sums) const {
    const auto own_values = values();
    const auto weights = Loop::weights(at_.left);
    Loop::weighed().wait(at_.left);
    Summer::begin_step(at_.left, sums);
    if constexpr (Loop::wide) hold_back();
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
    tell_started();
    Summer::wait(sums);
  }

  /// Writes a piece's rows, by way of this group's half of the last stage.
  TEGULA_DEVICE void write_rows(Sums& sums) const {
    const bool whole = Summer::normalize(piece_, side_, sums);
    if (Loop::wide || whole) sync_group(side_);  // Every warp has read the values that are overwritten.
    if (whole) {
      stage_rows<T>(sums);
    } else {
      stage_rows<f16>(sums);
    }
    sync_group(side_);

    constexpr int run = 16 / sizeof(T);
    constexpr int row_threads = Loop::half / run;
    const int rows = Loop::piece(piece_).rows;
    const int column = group_thread() % row_threads * run;
    TEGULA_UNROLL
    for (int first = 0; first < Loop::rows; first += warpgroup_size / row_threads) {
      const int row = first + group_thread() / row_threads;
      Summer::write(piece_, rows, row, side_ * Loop::half + column,
                    load_shared<Vector<uint32_t, 4>>(values().at(row, column)));
    }
    if (!whole) Summer::write_scales(split_, piece_, side_);  // Any earlier, the fence would wait for them.
  }

  template <class Stored>
  TEGULA_DEVICE void stage_rows(const Sums& sums) const {
    const SharedTile<Stored, Loop::rows, Loop::half, 128, tile_keys> rows{values().base};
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
  Cursor piece_;
  typename Loop::Position at_;
};

}  // namespace tegula::mla::sm90::plain
