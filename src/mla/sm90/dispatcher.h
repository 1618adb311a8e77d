// The loader group's walk through its block's pieces. A `Loader` fills the stages for each.
#pragma once

#include "mla/sm90/control.h"

namespace tegula::mla::sm90 {

class Dispatcher {
 public:
  TEGULA_DEVICE explicit Dispatcher(const Split& split) : split_(split), problem_(split.problem) {}

  /// The first pass is a rehearsal, made while the grid before this one may still be writing. Whatever it reads, it
  /// stays in bounds, and all that comes of it is that L2 fetches the first queries and keys. A plan that follows from
  /// shapes alone stands, and then the loader waits only at its first read.
  template <class Loader>
  TEGULA_DEVICE void run(Loader loader) const {
    Walker walker(Share{});
    Piece piece = {};
    TEGULA_NO_UNROLL
    for (bool rehearsal = starts_early();; rehearsal = false) {
      if (!rehearsal) {
        sync_group(loader_group);  // No load of the rehearsal may refill L1 after this.
        wait_for_previous_grid();
        forget_cached_loads();
      }
      const Share share =
          find_share<warpgroup_size>(split_, group_thread(), Control::scratch(), [] { sync_group(loader_group); });
      // With a long share, the next call gains most from an early start. With a short one, the combining kernel gains
      // most from finding this call's chains.
      if (!rehearsal && share.end - share.begin > 6 && split_.own_team.block_rows <= light_rows) allow_next_grid();
      walker = Walker(share);
      piece = walker.next(split_);
      if (!rehearsal) break;
      if (piece.of_prefix == 0) prefetch(loader, piece);
      if (has_fixed_counts(problem_)) break;
    }

    int members_done = 0;
    TEGULA_NO_UNROLL
    for (Cursor at;; at.advance(open_pieces)) {
      if (piece.of_prefix != 0) take_members(piece, members_done);
      Control::closed().wait_previous_turn(at);
      if (group_thread() == 0) store_record(Control::record(at), piece);
      Control::opened()[at].arrive_warp();
      if (piece.tiles == 0) break;
      loader.load(piece, at, walker.next_request());
      piece = members_done > 0 ? load_record<Piece>(Control::bundle()) : walker.next(split_);
    }
    wait_for_previous_grid();
    allow_next_grid();
    loader.drain();
  }

 private:
  /// `any_in_group` by way of shared memory. Only so does ptxas keep the walk in uniform registers, without spills.
  TEGULA_DEVICE static bool any_loader(bool vote) {
    const bool in_warp = ballot(vote) != 0;
    if (lane_index() == 0) store_shared(Control::votes() + group_thread() / warp_size, static_cast<uint8_t>(in_warp));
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
    return any_loader(early);
  }

  template <class Loader>
  TEGULA_DEVICE void prefetch(const Loader& loader, const Piece& piece) const {
    const Team& team = split_.own_team;
    const int member = team.gang.divide(block_index()).remainder;  // A gang's blocks take turns.
    constexpr int together = Loader::prefetched_together;
    const int tiles = smaller(piece.tiles, loader.rehearsed_tiles());
    loader.prefetch_queries(piece);
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < tiles; tile += together) {
      if (ballot(Control::inputs_ready().is_over(0)) != 0) break;  // Loading is quicker now.
      if (team.gang.divide(tile / together).remainder == member)
        loader.prefetch_keys(piece, piece.first_tile + tile, smaller(tiles - tile, together));
    }
  }

  /// Matches a bundle's piece, and cuts it down to the next member's rows where the schedule was wrong. `done` counts
  /// those members, and returns to 0 with the last.
  TEGULA_DEVICE void take_members(Piece& piece, int& done) const {
    const Members members = match_bundle(piece);
    if (group_thread() == 0) store_record(Control::bundle(), piece);
    sync_group(loader_group);
    const int member = members.first + done;
    piece = piece_of(piece, member, members.together);
    done = members.together || member + 1 == members.end ? 0 : done + 1;
  }

  /// The members of a bundle that have rows in a slab.
  struct Members {
    int first;
    int end;
    bool together;  ///< The schedule was right: they have the same pages in the piece, and no mask reaches it.
  };

  TEGULA_DEVICE Members match_bundle(const Piece& piece) const {
    const int block_rows = split_.prefix_team.block_rows;
    const int top = piece.first_row - cluster_rank() * block_rows;
    const int first = split_.by_request_rows.quotient(top);
    const int end =
        smaller(split_.by_request_rows.quotient(top + 2 * block_rows - 1) + 1, split_.schedule.members(piece.bundle));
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
    return {first, end, !any_loader(!same)};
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

  const Split& split_;
  const Problem& problem_;
};

}  // namespace tegula::mla::sm90
