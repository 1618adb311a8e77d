// How a loader warp finds its 16 keys of each tile: as a box in one page, or one by one.
#pragma once

#include "mla/sm90/control.h"

namespace tegula::mla::sm90 {

/// The first of a warp's 16 rows, on the three leading axes. A corner outside the tensor stands for rows of zeros.
struct Corner {
  int i;
  int j;
  int k;
  bool whole;  ///< Whether one box covers the rows.
};

TEGULA_HOST_DEVICE bool may_lie_in_boxes(const Problem& problem) {
  return !problem.sparse && problem.pages.size >= warp_keys;
}

/// Whether any tile may have rows that TMA did not bring. Otherwise only a request's last can.
TEGULA_HOST_DEVICE bool has_scattered_rows(const Problem& problem) {
  return problem.sparse || (problem.pages.entries > 1 && problem.pages.size % warp_keys != 0);
}

TEGULA_DEVICE bool gathers_throughout(const Problem& problem) {
  return uniform(has_scattered_rows(problem) ? 1 : 0) != 0;
}

TEGULA_DEVICE Corner key_corner(const Problem& problem, const Piece& piece, int key) {
  const Request& request = piece.request;
  if (key >= request.length) return {problem.pages.count, 0, 0, !request.broken};
  const int page = problem.page_of(request, key);
  const int token = problem.pages.by_size.divide(key).remainder;
  return {page, token, piece.kv_head,
          page != no_page && key + warp_keys <= request.length && token + warp_keys <= problem.pages.size};
}

/// Starts loading a box of rows, into this block or into both of a pair.
template <class Tile, class View>
TEGULA_DEVICE void fetch_box(Tile rows, const View& view, const Corner& at, int column, Barrier landed, bool paired,
                             Reuse reuse) {
  if (paired) {
    tma_multicast(rows, view, {at.i, at.j, at.k, column}, landed, 0b11, reuse);
  } else {
    tma_load(rows, view, {at.i, at.j, at.k, column}, landed, reuse);
  }
}

/// In a pair, the blocks' warps take turns to fetch boxes for both. `top` is the warp's first key in a tile.
TEGULA_DEVICE bool fetches_boxes(bool paired, int top) { return !paired || (top / warp_keys & 1) == cluster_rank(); }

/// Walks through a warp's 16 keys of each tile. Half of the lanes take the even tiles and half the odd ones, and the
/// entries are loaded two tiles ahead.
template <class Format>
class KeyRows {
 public:
  /// `first_key` is the warp's first in the first of `tiles` tiles.
  TEGULA_DEVICE KeyRows(const Problem& problem, const Piece& piece, int first_key, int tiles, bool rehearsal = false)
      : problem_(problem),
        piece_(piece),
        key_(first_key + lane_index() % warp_keys + lane_index() / warp_keys * tile_keys),
        end_(smaller(piece.request.length, first_key + (tiles - 1) * tile_keys + warp_keys)) {
    load_entry(!rehearsal);
  }

  TEGULA_DEVICE void next_tile() {
    first_lane_ ^= warp_keys;
    if (first_lane_ != 0) return;
    Slot slot = problem_.slot_from(entry_, piece_.request, key_);
    if (key_ >= end_) slot.page = no_page;
    row_ = problem_.row_at<Format>(slot, piece_.kv_head);
    lost_ = !problem_.sparse && (piece_.request.broken || (key_ < end_ && !row_));
    key_ += 2 * tile_keys;
    load_entry(false);
  }

  /// The lanes from this one on hold the tile's keys.
  [[nodiscard]] TEGULA_DEVICE int first_lane() const { return first_lane_; }
  [[nodiscard]] TEGULA_DEVICE bool holds_key() const { return (lane_index() & warp_keys) == first_lane_; }
  [[nodiscard]] TEGULA_DEVICE const cache::Row& row() const { return row_; }

  /// A bit for each of the tile's keys that has a row.
  [[nodiscard]] TEGULA_DEVICE uint16_t found() const { return votes(static_cast<bool>(row_)); }

  /// Whether the tile must read as NaN: in a dense call, the request is broken or a key is in no page.
  [[nodiscard]] TEGULA_DEVICE bool lost() const { return votes(lost_) != 0; }

 private:
  /// The load passes L1 by, which may hold entries from the rehearsal. The ballot makes the address come before the
  /// wait for the previous grid.
  TEGULA_DEVICE void load_entry(bool waits) {
    const Request& request = piece_.request;
    int* entry = const_cast<int*>(problem_.entry_of(request, key_));
    const bool loads = ballot(entry != nullptr) != 0 && key_ < end_;
    if (waits) wait_for_previous_grid();
    entry_ = loads ? Atomic<int>(*entry).load(memory_order_relaxed) : request.index;
  }

  [[nodiscard]] TEGULA_DEVICE uint16_t votes(bool vote) const {
    return static_cast<uint16_t>(static_cast<uint32_t>(ballot(vote)) >> first_lane_);
  }

  const Problem& problem_;
  const Piece& piece_;
  int key_;
  int end_;
  int entry_ = 0;
  int first_lane_ = warp_keys;
  cache::Row row_;
  bool lost_ = false;
};

/// Takes a warp through a piece's tiles, calling `fetch(corner)` or `gather(rows)` for each. Without `boxes`, it always
/// gathers. `begin()` comes first, and `near_end()` when `last_tiles` are left, unless those are 0 or all.
template <class Format, class Begin, class Fetch, class Gather, class NearEnd>
TEGULA_DEVICE void walk_keys(const Problem& problem, const Piece& piece, int top, bool boxes, Begin begin, Fetch fetch,
                             Gather gather, int last_tiles, NearEnd near_end) {
  int key = piece.first_tile * tile_keys + top;
  Corner corner = boxes ? key_corner(problem, piece, key) : Corner{};
  begin();
  TEGULA_NO_UNROLL
  for (int tiles = piece.tiles;;) {
    const int run = boxes ? 1 : tiles > last_tiles ? tiles - last_tiles : tiles;
    if (corner.whole) {
      fetch(corner);
    } else {
      KeyRows<Format> rows(problem, piece, key, run);
      TEGULA_NO_UNROLL
      for (int i = 0; i < run; ++i) {
        rows.next_tile();
        gather(rows);
      }
    }
    tiles -= run;
    if (tiles == 0) return;
    if (tiles == last_tiles) near_end();
    key += run * tile_keys;
    if (boxes) corner = key_corner(problem, piece, key);
  }
}

}  // namespace tegula::mla::sm90
