// How a loader warp finds 16 rows of 16-bit queries or keys.
#pragma once

#include "mla/sm90/plain_layout.h"

namespace tegula::mla::sm90::plain {

/// Rows of queries or keys, as TMA sees them.
template <class T>
struct Source {
  using View = TmaView<SharedTile<T, warp_keys, rope_columns>, 4>;

  View latent;
  View rope;
  int rope_column;  ///< Without a RoPE part, `rope` is `latent` and this is past its end, where TMA reads zeros.
};

template <class T>
struct Sources {
  Source<T> queries;
  Source<T> cache;

  TEGULA_DEVICE void prefetch_descriptors() const {
    cache.latent.prefetch_descriptor();
    cache.rope.prefetch_descriptor();
    queries.latent.prefetch_descriptor();
    queries.rope.prefetch_descriptor();
  }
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
  if (problem.sparse) return {0, 0, 0, false};
  if (key >= request.length) return {problem.pages.count, 0, 0, !request.broken};
  const int page = problem.page_of(request, key);
  const int token = problem.pages.by_size.divide(key).remainder;
  return {page, token, piece.kv_head,
          page != no_page && key + warp_keys <= request.length && token + warp_keys <= problem.pages.size};
}

/// Lists and small pages use up a line of entries in every tile, so it is fetched ahead.
TEGULA_DEVICE void prefetch_entry(const Problem& problem, const Request& request, int key) {
  const int* entry = key < request.length ? problem.entry_of(request, key) : nullptr;
  if (entry != nullptr) prefetch_global(entry);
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

/// A warp's rows of a tile.
template <class Tile>
TEGULA_DEVICE auto rows_from(Tile tile, int top) {
  return tile.template part<warp_keys, Tile::columns>(top, 0);
}

template <class Tile>
TEGULA_DEVICE void fill_with_nan(Tile target) {
  const int lane = afresh(lane_index());
  TEGULA_NO_UNROLL
  for (int word = 0; word < Tile::columns / 2; word += warp_size / warp_keys) {
    store_shared(target.at(lane % warp_keys, 2 * (word + lane / warp_keys)), ~uint32_t{0});
  }
}

}  // namespace tegula::mla::sm90::plain
