// Fills the stages from a 16-bit cache. Each warp owns 16 keys of a stage. It uses TMA where those lie in one page, and
// otherwise gathers them row by row, with zeros for keys that do not count.
#pragma once

#include "mla/sm90/plain_copies.h"

namespace tegula::mla::sm90::plain {

template <class Stages>
class Loader {
  using T = typename Stages::T;
  static constexpr int half = Stages::half;
  static constexpr int right_bytes = warp_keys * half * sizeof(T);
  static constexpr int left_bytes = right_bytes + warp_keys * rope_columns * sizeof(T);

 public:
  TEGULA_DEVICE Loader(const Split& split, const Sources<T>& sources)
      : split_(split),
        problem_(split.problem),
        queries_(sources.queries),
        cache_(sources.cache),
        top_(uniform(group_thread() / warp_size) * warp_keys) {}

  TEGULA_DEVICE void prefetch_queries(const Piece& piece) const {
    if (top_ < piece.rows) prefetch<2 * half>(queries_, query_corner(split_, piece, top_), Reuse::normal);
  }

  TEGULA_DEVICE void prefetch_keys(const Piece& piece, int tile) const {
    if (!problem_.sparse) prefetch<2 * half>(cache_, key_corner(problem_, piece, tile * tile_keys + top_), Reuse::none);
  }

  /// What L2 holds without loss. All light blocks start early, but only some of the others.
  [[nodiscard]] TEGULA_DEVICE int rehearsed_tiles() const { return split_.own_team.block_rows == wide_rows ? 4 : 2; }

  TEGULA_DEVICE void load(const Piece& piece, Cursor record) {
    const Team& team = split_.team(piece.of_prefix != 0);
    const bool paired = team.paired;
    wide_ = team.block_rows == wide_rows;
    int key = piece.first_tile * tile_keys + top_;
    Corner corner = key_corner(problem_, piece, key);
    if (top_ < team.block_rows) load_queries(piece, record);
    TEGULA_NO_UNROLL
    for (int tiles = piece.tiles;;) {
      if (corner.whole) {
        fetch_keys(corner, paired);
      } else {
        gather_keys(piece, key);
      }
      at_.next_left(wide());
      at_.next_right();
      if (--tiles == 0) break;
      key += tile_keys;
      corner = key_corner(problem_, piece, key);
    }
  }

  /// Waits for the last step's release, which is the last that the other block of a pair does to this one.
  TEGULA_DEVICE void drain() const {
    Control::released(right).wait(before(at_.right, right_stages));
    Control::released(left).wait(before(at_.left, left_stages(wide())));
  }

 private:
  [[nodiscard]] TEGULA_DEVICE bool wide() const { return Stages::max_rows == wide_rows && wide_; }

  TEGULA_DEVICE void load_queries(const Piece& piece, Cursor record) {
    const Corner at = query_corner(split_, piece, top_);
    const int top = Stages::first_query_row(record, wide()) + top_;
    const auto left_rows = rows_from(Stages::left_queries(at_, wide()), top);
    const auto right_rows = rows_from(Stages::right_queries(), top);
    const int row = top_ + lane_index() % warp_keys;
    const auto source = [&](const View<4>& view, int column = 0) -> const T* {
      if (row >= piece.rows) return nullptr;
      const auto [request, query, head] = split_.place(piece, row);
      return view.at<T>(request, query, head) + column;
    };

    Control::released(left).wait_previous_turn(at_.left);
    Barrier barrier = Control::landed(left)[at_.left];
    if (!at.whole) {
      gather(Stages::latent(left_rows), source(problem_.q_latent), half);
      gather(Stages::rope(left_rows), source(problem_.q_rope), problem_.rope_width);
      barrier.include_copies();
    } else if (elect_lane()) {
      barrier.expect(left_bytes);
      fetch_left(left_rows, queries_, at, barrier, false, Reuse::normal);
    }
    if (wide()) {
      Control::hand_over(barrier, 0);
      at_.next_left(true);
      // The lone right buffer is free once the piece before has all its weights.
      Control::weighed(right).wait(before(at_.right, right_stages));
      Control::released(left).wait_previous_turn(at_.left);
      barrier = Control::landed(left)[at_.left];
    }
    if (!at.whole) {
      gather(right_rows, source(problem_.q_latent, half), half);
      barrier.include_copies();
    } else if (elect_lane()) {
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

  /// In a pair, the blocks' warps take turns to fetch for both.
  [[nodiscard]] TEGULA_DEVICE bool fetches(bool paired) const {
    return !paired || (top_ / warp_keys & 1) == cluster_rank();
  }

  TEGULA_DEVICE void fetch_keys(const Corner& at, bool paired) const {
    const auto left_rows = rows_from(Stages::left_stage(at_.left), top_);
    const Barrier left_landed = Control::landed(left)[at_.left];
    Control::released(left).wait_previous_turn(at_.left);
    if (fetches(paired) && elect_lane()) fetch_left(left_rows, cache_, at, left_landed, paired, Reuse::none);
    Control::hand_over(left_landed, left_bytes);

    const Barrier right_landed = Control::landed(right)[at_.right];
    Control::released(right).wait_previous_turn(at_.right);
    if (fetches(paired) && elect_lane())
      fetch_right(rows_from(Stages::right_stage(at_.right), top_), cache_, at, right_landed, paired, Reuse::none);
    Control::hand_over(right_landed, right_bytes);
  }

  /// In a dense call, keys of a broken request or in no page read as NaN.
  TEGULA_DEVICE void gather_keys(const Piece& piece, int first_key) const {
    const int key = first_key + lane_index() % warp_keys;
    const bool inside = key < piece.request.length;
    cache::Row row;
    if (inside) row = problem_.row_of<cache::Uniform<T>>(piece.request, key, piece.kv_head);
    const auto* latent = reinterpret_cast<const T*>(row.codes);
    const auto left_rows = rows_from(Stages::left_stage(at_.left), top_);
    const auto right_rows = rows_from(Stages::right_stage(at_.right), top_);
    prefetch_entry(problem_, piece.request, key + 2 * tile_keys);
    Control::released(left).wait_previous_turn(at_.left);
    if (problem_.sparse) Control::mark_present(at_.left, latent != nullptr);
    if (!problem_.sparse && ballot((inside && !row) || piece.request.broken) != 0) {
      Control::released(right).wait_previous_turn(at_.right);
      fill_with_nan(left_rows);
      fill_with_nan(right_rows);
      fence_shared_for_async();
    } else {
      gather(Stages::latent(left_rows), latent, half);
      gather(Stages::rope(left_rows), reinterpret_cast<const T*>(row.rope), problem_.rope_width);
      Control::released(right).wait_previous_turn(at_.right);
      gather(right_rows, row ? latent + half : nullptr, half);
      Control::landed(left)[at_.left].include_copies();
    }
    Control::hand_over(Control::landed(left)[at_.left], 0);
    Control::hand_over(Control::landed(right)[at_.right], 0);
  }

  /// Starts copying a warp's rows, of which lane l gives row l. Null rows, and columns from `width` on, get zeros.
  /// Eight lanes take a row, 128 bytes at a time.
  template <class Tile>
  TEGULA_DEVICE void gather(Tile target, const T* own_row, int width) const {
    constexpr int row_lanes = Tile::swizzle_bytes / 16;
    const unsigned lane = afresh(lane_index());
    const int column = lane % row_lanes * (Tile::panel_columns / row_lanes);
    TEGULA_UNROLL
    for (int first = 0; first < warp_keys; first += warp_size / row_lanes) {
      const int row = first + lane / row_lanes;
      const T* start = shuffle_pointer(own_row, row);
      const bool inside = start != nullptr && column < width;
      const T* source = inside ? start + column : problem_.q_latent.at<T>();
      TEGULA_UNROLL
      for (int panel = 0; panel < Tile::columns / Tile::panel_columns; ++panel) {
        copy_async<16>(target.at(row, column) + panel * Tile::panel_stride, source + panel * Tile::panel_columns,
                       inside ? 16 : 0);
      }
    }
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
