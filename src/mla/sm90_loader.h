// The loader group of the Hopper kernel: it walks the block's pieces and fills the stages. Each warp owns 16 keys of a
// stage. It uses TMA where those lie in one page, and otherwise gathers them row by row, with zeros past the end.
#pragma once

#include "mla/sm90_copies.h"

namespace tegula::mla::sm90 {

template <class Stages>
class Loader {
  using T = typename Stages::T;
  static constexpr int half = Stages::half;
  static constexpr int rehearsed_tiles = 4;
  static constexpr int right_bytes = warp_keys * half * sizeof(T);
  static constexpr int left_bytes = right_bytes + warp_keys * rope_columns * sizeof(T);

 public:
  TEGULA_DEVICE Loader(const Split& split, const Source<T>& queries, const Source<T>& cache)
      : split_(split),
        problem_(split.problem),
        queries_(queries),
        cache_(cache),

        top_(uniform(group_thread() / warp_size) * warp_keys) {}

  /// The first pass is a rehearsal, made while the grid before this one may still be writing. Whatever it reads, it
  /// stays in bounds, and all that comes of it is that L2 fetches the first queries and keys.
  TEGULA_DEVICE void run_share() {
    TEGULA_NO_UNROLL
    for (bool rehearsal = starts_early();; rehearsal = false) {
      if (!rehearsal) {
        sync_group(loader_group);  // No load of the rehearsal may refill L1 after this.
        wait_for_previous_grid();
        forget_cached_loads();
      }
      Walker walker(
          find_share<warpgroup_size>(split_, group_thread(), Control::scratch(), [] { sync_group(loader_group); }));
      TEGULA_NO_UNROLL
      for (int members_done = 0;;) {
        const Walker again = walker;
        Piece piece = walker.next(split_);
        if (piece.of_prefix != 0 && !take_members(piece, members_done)) walker = again;
        if (rehearsal) {
          prefetch_piece(piece);
          break;
        }
        Control::released(left).wait_previous_turn(at_.left);  // A piece's record is free once its first stage is.
        if (group_thread() == 0) store_record(Control::piece(at_.piece), for_consumers(piece));
        Control::opened()[at_.piece].arrive_warp();
        if (piece.tiles == 0) return drain();
        load_piece(piece);
      }
    }
  }

 private:
  TEGULA_DEVICE static bool any_in_group(bool vote) {
    const auto warp_vote = static_cast<uint8_t>(ballot(vote) != 0);
    if (lane_index() == 0) store_shared(Control::votes() + group_thread() / warp_size, warp_vote);
    sync_group(loader_group);
    const bool any = load_shared<uint32_t>(Control::votes()) != 0;
    sync_group(loader_group);
    return any;
  }

  /// Whether the grid before this one is still running. The score group needs a moment to say that it is not.
  TEGULA_DEVICE static bool starts_early() {
    bool early = true;
    TEGULA_NO_UNROLL
    for (int tries = 0; tries < 6 && early; ++tries) early = !Control::inputs_ready().is_over(0);
    return any_in_group(early);
  }

  /// Waits for the last step's release, which is the last that the other block of a pair does to this one.
  TEGULA_DEVICE void drain() const {
    Control::released(right).wait(before(at_.right, right_stages));
    Control::released(left).wait(before(at_.left, left_stages(wide_)));
  }

  /// A broken request gets keys without end, so that no mask hides its NaN.
  TEGULA_DEVICE static Piece for_consumers(Piece piece) {
    if (piece.request.broken) piece.request.length = INT32_MAX;
    return piece;
  }

  /// Matches a bundle's piece, and cuts it down to the next member's rows where the schedule was wrong. Returns whether
  /// that is the last of it.
  TEGULA_DEVICE bool take_members(Piece& piece, int& done) const {
    const Members members = match_bundle(piece);
    const int member = members.first + done;
    piece = piece_of(piece, member, members.together);
    done = members.together || member + 1 == members.end ? 0 : done + 1;
    return done == 0;
  }

  /// The members of a bundle that have rows in a slab.
  struct Members {
    int first;
    int end;
    bool together;  ///< The schedule was right: they have the same pages in the piece, and no mask reaches it.
  };

  TEGULA_DEVICE Members match_bundle(const Piece& piece) const {
    const int top = piece.first_row - cluster_rank() * wide_rows;
    const int first = split_.by_request_rows.quotient(top);
    const int end =
        smaller(split_.by_request_rows.quotient(top + 2 * wide_rows - 1) + 1, split_.schedule.members(piece.bundle));
    const int end_key = (piece.first_tile + piece.tiles) * tile_keys;
    const int member = first + group_thread() % (end - first);
    const Request leader = problem_.request(split_.schedule.member(piece.bundle, first));
    const Request request = problem_.request(split_.schedule.member(piece.bundle, member));

    bool same = problem_.unmasked_keys(leader) >= end_key && problem_.unmasked_keys(request) >= end_key;
    if (same) {
      const Pages& pages = problem_.pages;
      const int end_entry = pages.by_size.quotient(end_key - 1) + 1;
      const int stride = warpgroup_size / (end - first);
      for (int entry = pages.by_size.quotient(piece.first_tile * tile_keys) + group_thread() / (end - first);
           entry < end_entry; entry += stride) {
        same &= pages.page(request.index, request.first_entry + entry) ==
                pages.page(leader.index, leader.first_entry + entry);
      }
    }
    return {first, end, !any_in_group(!same)};
  }

  /// A bundle's piece with its leader's pages; or, where the schedule was wrong, one member's rows of it.
  TEGULA_DEVICE Piece piece_of(Piece piece, int member, bool together) const {
    piece.request = problem_.request(split_.schedule.member(piece.bundle, member));
    if (together) return piece;
    const int top = piece.first_row - member * split_.request_rows();
    const int skipped = larger(-top, 0);
    piece.bundle = -1;
    piece.first_row = top + skipped;
    piece.rows = larger(smaller(piece.rows, split_.request_rows() - top) - skipped, 0);
    piece.slot += skipped;
    return piece;
  }

  TEGULA_DEVICE void prefetch_piece(const Piece& piece) const {
    const int tiles = smaller(piece.tiles, rehearsed_tiles);
    Corner corner = key_corner(problem_, piece, piece.first_tile * tile_keys + top_);
    if (top_ < piece.rows) prefetch<2 * half>(queries_, query_corner(split_, piece, top_), Reuse::normal);
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      if (ballot(Control::inputs_ready().is_over(0)) != 0) break;  // Loading is quicker now.
      if (tile > 0) corner = key_corner(problem_, piece, (piece.first_tile + tile) * tile_keys + top_);
      prefetch<2 * half>(cache_, corner, Reuse::none);
    }
  }

  TEGULA_DEVICE void load_piece(const Piece& piece) {
    const Team& team = split_.team(piece.of_prefix != 0);
    wide_ = team.block_rows == wide_rows;
    const bool paired = team.paired;
    int key = piece.first_tile * tile_keys + top_;
    Corner corner = key_corner(problem_, piece, key);
    if (top_ < team.block_rows) load_queries(piece, wide_);
    at_.next_piece();
    TEGULA_NO_UNROLL
    for (int tiles = piece.tiles;;) {
      if (corner.whole) {
        fetch_keys(corner, paired);
      } else {
        gather_keys(piece, key);
      }
      at_.next_left(wide_);
      at_.next_right();
      if (--tiles == 0) break;
      key += tile_keys;
      corner = key_corner(problem_, piece, key);
    }
  }

  TEGULA_DEVICE void load_queries(const Piece& piece, bool wide) {
    const Corner at = query_corner(split_, piece, top_);
    const int top = Stages::first_query_row(at_, wide) + top_;
    const auto left_rows = rows_from(Stages::left_queries(at_, wide), top);
    const auto right_rows = rows_from(Stages::right_queries(), top);
    const int row = top_ + lane_index() % warp_keys;
    const auto source = [&](const View<4>& view) {
      if (row >= piece.rows) return int64_t{absent};
      const auto [request, query, head] = split_.place(piece, row);
      return view.offset(request, query, head);
    };

    Barrier barrier = Control::landed(left)[at_.left];
    if (!at.whole) {
      gather(Stages::latent(left_rows), problem_.q_latent.at<T>(), source(problem_.q_latent), half);
      gather(Stages::rope(left_rows), problem_.q_rope.at<T>(), source(problem_.q_rope), problem_.rope_width);
      barrier.include_copies();
    } else if (elect_lane()) {
      barrier.expect(left_bytes);
      tma_load(Stages::latent(left_rows), queries_.latent, {at.i, at.j, at.k, 0}, barrier);
      tma_load(Stages::rope(left_rows), queries_.rope, {at.i, at.j, at.k, queries_.rope_column}, barrier);
    }
    if (wide) {
      hand_over(barrier, 0);
      at_.next_left(wide);

      // The right side has one buffer, which is free once the piece before has all its weights.
      Control::weighed(right).wait(before(at_.right, right_stages));
      Control::released(left).wait_previous_turn(at_.left);
      barrier = Control::landed(left)[at_.left];
    }
    if (!at.whole) {
      gather(right_rows, problem_.q_latent.at<T>() + half, source(problem_.q_latent), half);
      barrier.include_copies();
    } else if (elect_lane()) {
      barrier.expect(right_bytes);
      tma_load(right_rows, queries_.latent, {at.i, at.j, at.k, half}, barrier);
    }
  }

  /// In a pair, the blocks' warps take turns to fetch for both.
  [[nodiscard]] TEGULA_DEVICE bool fetches(bool paired) const {
    return !paired || (top_ / warp_keys & 1) == cluster_rank();
  }

  TEGULA_DEVICE void fetch_keys(const Corner& at, bool paired) const {
    const auto fetch = [&](auto rows, const auto& view, int column, Barrier barrier) {
      if (paired) {
        tma_multicast(rows, view, {at.i, at.j, at.k, column}, barrier, 0b11, Reuse::none);
      } else {
        tma_load(rows, view, {at.i, at.j, at.k, column}, barrier, Reuse::none);
      }
    };
    const auto left_rows = rows_from(Stages::left_stage(at_.left), top_);
    const Barrier left_landed = Control::landed(left)[at_.left];
    Control::released(left).wait_previous_turn(at_.left);
    if (fetches(paired) && elect_lane()) {
      fetch(Stages::latent(left_rows), cache_.latent, 0, left_landed);
      fetch(Stages::rope(left_rows), cache_.rope, cache_.rope_column, left_landed);
    }
    hand_over(left_landed, left_bytes);

    const Barrier right_landed = Control::landed(right)[at_.right];
    Control::released(right).wait_previous_turn(at_.right);
    if (fetches(paired) && elect_lane())
      fetch(rows_from(Stages::right_stage(at_.right), top_), cache_.latent, half, right_landed);
    hand_over(right_landed, right_bytes);
  }

  /// Keys of a broken request, or in no page, read as NaN.
  TEGULA_DEVICE void gather_keys(const Piece& piece, int first_key) const {
    const int key = first_key + lane_index() % warp_keys;
    const Corner at = key_corner(problem_, piece, key);
    const auto source = [&](const View<4>& view) {
      return key < piece.request.length ? view.offset(at.i, at.j, at.k) : absent;
    };
    const auto left_rows = rows_from(Stages::left_stage(at_.left), top_);
    const auto right_rows = rows_from(Stages::right_stage(at_.right), top_);
    prefetch_entry(problem_, piece.request, key + 2 * tile_keys);
    Control::released(left).wait_previous_turn(at_.left);
    if (ballot(at.i == no_page || piece.request.broken) != 0) {
      Control::released(right).wait_previous_turn(at_.right);
      fill_with_nan(left_rows);
      fill_with_nan(right_rows);
      fence_shared_for_async();
    } else {
      gather(Stages::latent(left_rows), problem_.latent.at<T>(), source(problem_.latent), half);
      gather(Stages::rope(left_rows), problem_.rope.at<T>(), source(problem_.rope), problem_.rope_width);
      Control::released(right).wait_previous_turn(at_.right);
      gather(right_rows, problem_.latent.at<T>() + half, source(problem_.latent), half);
      Control::landed(left)[at_.left].include_copies();
    }
    hand_over(Control::landed(left)[at_.left], 0);
    hand_over(Control::landed(right)[at_.right], 0);
  }

  /// Ends this warp's part in filling a stage, to which TMA is to bring `bytes` for it.
  TEGULA_DEVICE static void hand_over(Barrier landed, int bytes) {
    sync_warp();
    if (elect_lane()) landed.arrive_and_expect(bytes);
  }

  const Split& split_;
  const Problem& problem_;
  const Source<T>& queries_;
  const Source<T>& cache_;

  int top_;  ///< This warp's first row.
  bool wide_ = false;
  Position at_;
};

}  // namespace tegula::mla::sm90
