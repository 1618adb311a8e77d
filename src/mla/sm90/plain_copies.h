// The TMA boxes of 16-bit queries and keys.
#pragma once

#include "mla/sm90/key_rows.h"
#include "mla/sm90/plain_layout.h"
#include "mla/sm90/swizzled_copies.h"

namespace tegula::mla::sm90::plain {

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

/// The box may run past the piece's rows, into heads whose results are dropped.
TEGULA_DEVICE Corner query_corner(const Split& split, const Piece& piece, int row) {
  const Problem& problem = split.problem;
  if (row >= piece.rows) return {0, 0, problem.heads, true};
  const auto [request, query, head] = split.place(piece, row);
  const int count = smaller(piece.rows - row, warp_keys);
  return {problem.ragged() ? 0 : request, query, head, head + count <= (piece.kv_head + 1) * problem.group()};
}

/// One lane asks L2 for these columns of a box's latent part.
template <int First, int End, class T>
TEGULA_DEVICE void prefetch_columns(const Source<T>& source, const Corner& at, Reuse reuse) {
  TEGULA_UNROLL
  for (int column = First; column < End; column += rope_columns)
    tma_prefetch(source.latent, {at.i, at.j, at.k, column}, reuse);
}

/// Asks L2 for a box of rows.
template <int Width, class T>
TEGULA_DEVICE void prefetch(const Source<T>& source, const Corner& at, Reuse reuse) {
  if (!elect_lane()) return;
  prefetch_columns<0, Width>(source, at, reuse);
  tma_prefetch(source.rope, {at.i, at.j, at.k, source.rope_column}, reuse);
}

}  // namespace tegula::mla::sm90::plain
