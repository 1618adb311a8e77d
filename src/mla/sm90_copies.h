// How one warp of the Hopper kernel's loader finds and copies 16 rows of queries or keys.
#pragma once

#include "mla/sm90_layout.h"

namespace tegula::mla::sm90 {

/// The offset of a row that reads as zeros.
constexpr int64_t absent = -1;

/// Rows of queries or keys, as TMA sees them.
template <class T>
struct Source {
  using View = TmaView<SharedTile<T, warp_keys, rope_columns>, 4>;

  View latent;
  View rope;
  int rope_column;  ///< Without a RoPE part, `rope` is `latent` and this is past its end, where TMA reads zeros.
};

/// The first of a warp's 16 rows, on the three leading axes. A corner outside the tensor stands for rows of zeros.
struct Corner {
  int i;
  int j;
  int k;
  bool whole;  ///< Whether one box covers the rows.
};

TEGULA_DEVICE Corner key_corner(const Problem& problem, const Piece& piece, int key) {
  const Request& request = piece.request;
  if (key >= request.length) return {problem.pages.count, 0, 0, !request.broken};
  const int page = problem.page_of(request, key);
  const int token = problem.pages.by_size.divide(key).remainder;
  return {page, token, piece.kv_head,
          page != no_page && key + warp_keys <= request.length && token + warp_keys <= problem.pages.size};
}

/// Small pages use up a line of the table in every tile, so it is fetched ahead.
TEGULA_DEVICE void prefetch_entry(const Problem& problem, const Request& request, int key) {
  const Pages& pages = problem.pages;
  if (pages.table == nullptr || key >= request.length) return;
  prefetch_global(pages.table + request.index * pages.stride + request.first_entry + pages.by_size.quotient(key));
}

/// The box may run past the piece's rows, into heads whose results are dropped.
TEGULA_DEVICE Corner query_corner(const Split& split, const Piece& piece, int row) {
  const Problem& problem = split.problem;
  if (row >= piece.rows) return {0, 0, problem.heads, true};
  const auto [request, query, head] = split.place(piece, row);
  const int count = smaller(piece.rows - row, warp_keys);
  return {problem.ragged() ? 0 : request, query, head, head + count <= (piece.kv_head + 1) * problem.group()};
}

/// Asks L2 for a box of rows.
template <int Width, class T>
TEGULA_DEVICE void prefetch(const Source<T>& source, const Corner& at, Reuse reuse) {
  if (!elect_lane()) return;
  TEGULA_UNROLL
  for (int column = 0; column < Width; column += rope_columns)
    tma_prefetch(source.latent, {at.i, at.j, at.k, column}, reuse);
  tma_prefetch(source.rope, {at.i, at.j, at.k, source.rope_column}, reuse);
}

/// A warp's rows of a tile.
template <class Tile>
TEGULA_DEVICE auto rows_from(Tile tile, int top) {
  return tile.template part<warp_keys, Tile::columns>(top, 0);
}

/// Starts copying a warp's rows, of which lane l gives the offset of row l. Rows that are `absent`, and columns from
/// `width` on, get zeros. Eight lanes take a row, 128 bytes at a time.
template <class Tile, class T>
TEGULA_DEVICE void gather(Tile target, const T* data, int64_t offset, int width) {
  constexpr int row_lanes = Tile::swizzle_bytes / 16;
  const int column = lane_index() % row_lanes * (Tile::panel_columns / row_lanes);
  TEGULA_UNROLL
  for (int first = 0; first < warp_keys; first += warp_size / row_lanes) {
    const int row = first + lane_index() / row_lanes;
    const int64_t start = shuffle(offset, row);
    const bool inside = start != absent && column < width;
    const T* source = inside ? data + start + column : data;
    TEGULA_UNROLL
    for (int panel = 0; panel < Tile::columns / Tile::panel_columns; ++panel) {
      copy_async<16>(target.at(row, column) + panel * Tile::panel_stride, source + panel * Tile::panel_columns,
                     inside ? 16 : 0);
    }
  }
}

template <class Tile>
TEGULA_DEVICE void fill_with_nan(Tile target) {
  TEGULA_NO_UNROLL
  for (int word = 0; word < Tile::columns / 2; word += warp_size / warp_keys) {
    store_shared(target.at(lane_index() % warp_keys, 2 * (word + lane_index() / warp_keys)), ~uint32_t{0});
  }
}

}  // namespace tegula::mla::sm90
