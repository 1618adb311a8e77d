// Fills the stages from a 16-bit cache. Each warp owns 16 keys of a stage. It uses TMA where those lie in one page, and
// otherwise gathers them row by row, with zeros for keys that do not count.
#pragma once

#include "mla/sm90/plain_copies.h"

namespace tegula::mla::sm90::plain {

template <class Stages>
class Loader {
  using T = typename Stages::T;
  using Rows = KeyRows<cache::Uniform<T>>;
  static constexpr int half = Stages::half;
  static constexpr int right_bytes = warp_keys * half * sizeof(T);
  static constexpr int left_bytes = right_bytes + warp_keys * rope_columns * sizeof(T);

 public:
  static constexpr int prefetched_together = 1;

  TEGULA_DEVICE Loader(const Split& split, const Sources<T>& sources)
      : split_(split),
        problem_(split.problem),
        queries_(sources.queries),
        cache_(sources.cache),
        top_(uniform(group_thread() / warp_size) * warp_keys) {}

  TEGULA_DEVICE void prefetch_queries(const Piece& piece) const {
    if (top_ < piece.rows) prefetch<2 * half>(queries_, query_corner(split_, piece, top_), Reuse::normal);
  }

  TEGULA_DEVICE void prefetch_keys(const Piece& piece, int tile, int /*tiles*/) const {
    if (!problem_.sparse) prefetch<2 * half>(cache_, key_corner(problem_, piece, tile * tile_keys + top_), Reuse::none);
  }

  /// What L2 holds without loss. All light blocks start early, but only some of the others.
  [[nodiscard]] TEGULA_DEVICE int rehearsed_tiles() const { return split_.own_team.block_rows == wide_rows ? 4 : 2; }

  TEGULA_DEVICE void load(const Piece& piece, Cursor record, int /*next_request*/) {
    const Team& team = split_.team(piece.of_prefix != 0);
    const bool paired = team.paired;
    wide_ = team.block_rows == wide_rows;
    walk_keys<cache::Uniform<T>>(
        problem_, piece, top_, may_lie_in_boxes(problem_),
        [&] {
          wait_for_previous_grid();
          if (top_ < team.block_rows) load_queries(piece, record);
        },
        [&](const Corner& corner) { fetch_keys(corner, paired); }, [&](const Rows& rows) { gather_keys(rows); }, 0,
        [] {});
  }

  /// Waits for the last step's release, which is the last that the other block of a pair does to this one.
  TEGULA_DEVICE void drain() const {
    Control::released(right).wait(before(at_.right, right_stages));
    Control::released(left).wait(before(at_.left, left_stages(wide())));
  }

 private:
  [[nodiscard]] TEGULA_DEVICE bool wide() const {
    return Stages::min_rows == wide_rows || (Stages::max_rows == wide_rows && wide_);
  }

  TEGULA_DEVICE void next_step() {
    at_.next_left(wide());
    at_.next_right();
  }

  TEGULA_DEVICE void load_queries(const Piece& piece, Cursor record) {
    const Corner at = query_corner(split_, piece, top_);
    const int top = Stages::first_query_row(record, wide()) + top_;
    const auto left_rows = rows_from(Stages::left_queries(at_, wide()), top);
    const auto right_rows = rows_from(Stages::right_queries(), top);
    const int row = top_ + lane_index() % warp_keys;
    const auto source = [&](const View<4>& view) -> const T* {
      if (row >= piece.rows) return nullptr;
      const auto [request, query, head] = split_.place(piece, row);
      return view.at<T>(request, query, head);
    };

    Control::released(left).wait_previous_turn(at_.left);
    Barrier barrier = Control::landed(left)[at_.left];
    if (!at.whole) {
      Gather<T>(source(problem_.q_latent)).copy(Stages::latent(left_rows));
      Gather<T>(source(problem_.q_rope)).copy(Stages::rope(left_rows), 0, problem_.rope_width);
      barrier.include_copies();
    }
    if (elect_lane() && at.whole) {
      barrier.expect(left_bytes);
      fetch_left(left_rows, queries_, at, barrier, false, Reuse::normal);
    }
    if (wide()) {
      Control::hand_over(barrier, 0);
      // The lone right buffer is free once the piece before has all its weights.
      Control::weighed().wait(before(at_.left, left_buffers));
      at_.next_left(true);
      Control::released(left).wait_previous_turn(at_.left);
      barrier = Control::landed(left)[at_.left];
    }
    if (!at.whole) {
      Gather<T>(source(problem_.q_latent)).copy(right_rows, half);
      barrier.include_copies();
    }
    if (elect_lane() && at.whole) {
      barrier.expect(right_bytes);
      fetch_right(right_rows, queries_, at, barrier, false, Reuse::normal);
    }
  }

  template <class Tile>
  TEGULA_DEVICE static void fetch_left(Tile rows, const Source<T>& source, const Corner& at, Barrier landed,
                                       bool paired, Reuse reuse) {
    fetch_box(Stages::latent(rows), source.latent, at, 0, landed, paired, reuse);
    fetch_box(Stages::rope(rows), source.rope, at, source.rope_column, landed, paired, reuse);
  }

  template <class Tile>
  TEGULA_DEVICE static void fetch_right(Tile rows, const Source<T>& source, const Corner& at, Barrier landed,
                                        bool paired, Reuse reuse) {
    fetch_box(rows, source.latent, at, half, landed, paired, reuse);
  }

  TEGULA_DEVICE void fetch_keys(const Corner& at, bool paired) {
    const auto left_rows = rows_from(Stages::left_stage(at_.left), top_);
    const Barrier left_landed = Control::landed(left)[at_.left];
    Control::released(left).wait_previous_turn(at_.left);
    if (fetches_boxes(paired, top_) && elect_lane())
      fetch_left(left_rows, cache_, at, left_landed, paired, Reuse::none);
    Control::hand_over(left_landed, left_bytes);
    if (Stages::both_hold_back && fetches_boxes(paired, top_) && elect_lane())
      prefetch_columns<half, 2 * half>(cache_, at, Reuse::none);

    const Barrier right_landed = Control::landed(right)[at_.right];
    Control::released(right).wait_previous_turn(at_.right);
    if (fetches_boxes(paired, top_) && elect_lane())
      fetch_right(rows_from(Stages::right_stage(at_.right), top_), cache_, at, right_landed, paired, Reuse::none);
    Control::hand_over(right_landed, right_bytes);
    next_step();
  }

  TEGULA_DEVICE void gather_keys(const Rows& rows) {
    const Gather<T> latent(rows.row().codes, rows.first_lane());
    const Gather<T, 2> rope(rows.row().rope, rows.first_lane());
    const auto left_rows = rows_from(Stages::left_stage(at_.left), top_);
    const Barrier left_landed = Control::landed(left)[at_.left];
    Control::released(left).wait_previous_turn(at_.left);
    if (problem_.sparse) Control::mark_present(at_.left, rows.found());
    if (rows.lost()) {
      fill_with_nan(left_rows);
    } else {
      latent.copy(Stages::latent(left_rows));
      rope.copy(Stages::rope(left_rows), 0, problem_.rope_width);
      left_landed.include_copies();
    }
    Control::hand_over(left_landed, 0);

    const auto right_rows = rows_from(Stages::right_stage(at_.right), top_);
    const Barrier right_landed = Control::landed(right)[at_.right];
    Control::released(right).wait_previous_turn(at_.right);
    if (rows.lost()) {
      fill_with_nan(right_rows);
    } else {
      latent.copy(right_rows, half);
      right_landed.include_copies();
    }
    Control::hand_over(right_landed, 0);
    next_step();
  }

  const Split& split_;
  const Problem& problem_;
  const Source<T>& queries_;
  const Source<T>& cache_;
  int top_;  ///< This warp's first row.
  typename Stages::Position at_;
  bool wide_ = false;
};

}  // namespace tegula::mla::sm90::plain
