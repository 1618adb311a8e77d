// How a loader warp brings 16 rows into swizzled tiles, which the tensor cores read where they lie.
#pragma once

#include "mla/sm90/control.h"

namespace tegula::mla::sm90 {

/// Rows of queries or keys, as TMA sees them.
template <class T>
struct Source {
  TmaView<SharedTile<T, warp_keys, 128 / sizeof(T)>, 4> latent;
  TmaView<SharedTile<T, warp_keys, rope_columns>, 4> rope;
  int rope_column;  ///< Without a RoPE part, `rope` is `latent` and this is past its end, where TMA reads zeros.
};

/// The two parts of the queries or of the cache.
template <class T>
struct Parts {
  GlobalTensor<T, 4> latent;
  GlobalTensor<T, 4> rope;

  Parts(const Problem& problem, const View<4>& latent_view, const View<4>& rope_view, int i, int j, int k)
      : latent{latent_view.at<T>(),
               {i, j, k, problem.value_width},
               {latent_view.strides[0], latent_view.strides[1], latent_view.strides[2], 1}},
        rope{rope_view.at<T>(),
             {i, j, k, problem.rope_width},
             {rope_view.strides[0], rope_view.strides[1], rope_view.strides[2], 1}} {}

  static Parts of_queries(const Problem& p) {
    return {p, p.q_latent, p.q_rope, p.ragged() ? 1 : p.batch, p.queries, p.heads};
  }
  static Parts of_cache(const Problem& p) { return {p, p.latent, p.rope, p.pages.count, p.pages.size, p.kv_heads}; }

  [[nodiscard]] bool has_rope() const { return rope.sizes[3] > 0; }
  [[nodiscard]] bool suit_tma() const { return latent.suits_tma() && (!has_rope() || rope.suits_tma()); }

  [[nodiscard]] Source<T> source(int row_axis) const {
    return {
        {latent, row_axis}, {has_rope() ? rope : latent, row_axis}, has_rope() ? 0 : static_cast<int>(latent.sizes[3])};
  }
};

/// A warp's rows of a tile.
template <class Tile>
TEGULA_DEVICE auto rows_from(Tile tile, int top) {
  return tile.template part<warp_keys, Tile::columns>(top, 0);
}

/// Copies rows that lie anywhere, with `RowLanes` lanes to a row. Fewer need fewer registers. All shuffles come first,
/// since one that followed a copy would wait in line behind it.
template <class T, int RowLanes = 8>
class Gather {
  static constexpr int run = 16 / sizeof(T);
  static constexpr int pass_rows = warp_size / RowLanes;

 public:
  /// The lanes from `first_lane` on give the rows, or null for zeros.
  TEGULA_DEVICE explicit Gather(const void* own_row, int first_lane = 0) {
    TEGULA_UNROLL
    for (int pass = 0; pass < warp_keys / pass_rows; ++pass)
      rows_[pass] = shuffle(reinterpret_cast<uintptr_t>(own_row), first_lane + row(pass));
  }

  /// Starts copying the columns from `first` on. In a tile of one panel, those from `width` on get zeros.
  template <class Tile>
  TEGULA_DEVICE void copy(Tile target, int first = 0, int width = Tile::columns) const {
    TEGULA_UNROLL
    for (int pass = 0; pass < warp_keys / pass_rows; ++pass) {
      TEGULA_UNROLL
      for (int start = 0; start < Tile::panel_columns; start += RowLanes * run) {
        const int column = start + static_cast<int>(lane_ % RowLanes * run);
        const int bytes = rows_[pass] != 0 && column < width ? 16 : 0;
        const uintptr_t source = rows_[pass] + static_cast<unsigned>(first + column) * sizeof(T);
        TEGULA_UNROLL
        for (int panel = 0; panel < Tile::columns / Tile::panel_columns; ++panel) {
          copy_async<16, 64>(target.at(row(pass), column) + panel * Tile::panel_stride,
                             std::bit_cast<const void*>(source + panel * Tile::swizzle_bytes), bytes);
        }
      }
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE int row(int pass) const { return pass * pass_rows + static_cast<int>(lane_ / RowLanes); }

  unsigned lane_ = afresh(lane_index());
  uintptr_t rows_[warp_keys / pass_rows];
};

template <class Tile>
TEGULA_DEVICE void fill_with_nan(Tile target) {
  constexpr int word_columns = 32 / Tile::element_bits;
  const int lane = afresh(lane_index());
  TEGULA_NO_UNROLL
  for (int word = 0; word < Tile::columns / word_columns; word += warp_size / warp_keys) {
    store_shared(target.at(lane % warp_keys, word_columns * (word + lane / warp_keys)), ~uint32_t{0});
  }
  fence_shared_for_async();
}

}  // namespace tegula::mla::sm90
