// Tiles moved by TMA. One thread calls each function; the view is a member of the kernel object.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/barrier.h"
#include "tegula/tile/global.h"
#include "tegula/tile/shared.h"

namespace tegula::tile {

/// A global tensor as TMA sees it, cut for shared tiles shaped like `Tile`. A tile's columns run along the last axis.
template <class Tile, int Rank>
struct TmaView {
  static_assert(Tile::rows <= 256, "TMA moves at most 256 rows at a time");

  arch::TensorMap map;

  TmaView() = default;

  /// A tile's rows run along `row_axis`.
  TmaView(const GlobalTensor<typename Tile::Element, Rank>& tensor, int row_axis) {
    if (row_axis < 0 || row_axis >= Rank - 1) {
      throw InvalidArgument("TmaView: row_axis must be an axis before the last, found " + std::to_string(row_axis));
    }
    if (tensor.sizes[Rank - 1] > 1 && tensor.strides[Rank - 1] != 1) {
      throw InvalidArgument("TmaView: the last stride must be 1, found " + std::to_string(tensor.strides[Rank - 1]));
    }
    constexpr int element_bytes = sizeof(typename Tile::Element);
    TensorMapSpec spec{
        tensor.data, element_bytes, Rank, {}, {}, {}, Tile::swizzle_bytes, std::same_as<typename Tile::Element, bf16>};
    for (int axis = 0; axis < Rank; ++axis) {
      const int inner_first = Rank - 1 - axis;
      spec.sizes[inner_first] = tensor.sizes[axis];
      spec.stride_bytes[inner_first] = tensor.sizes[axis] > 1 ? tensor.strides[axis] * element_bytes : 16;
      spec.box[inner_first] = axis == row_axis ? Tile::rows : 1;
    }
    spec.box[0] = Tile::panel_columns;
    map = arch::make_tensor_map(spec);
  }

  /// Fetches the descriptor ahead of its first use.
  TEGULA_DEVICE void prefetch_descriptor() const { arch::prefetch_tensor_map(map); }

  /// Calls `move(address, coordinates)` for each panel of a tile whose corner is at `corner`.
  template <class Part, class Move>
  TEGULA_DEVICE static void for_each_panel(Part tile, const int (&corner)[Rank], Move move) {
    static_assert(std::same_as<typename Part::Element, typename Tile::Element> && Part::rows == Tile::rows &&
                      Part::swizzle_bytes == Tile::swizzle_bytes,
                  "a tile must have the element type, rows and swizzle that its TMA view was made for");
    TEGULA_UNROLL
    for (int column = 0; column < Part::columns; column += Part::panel_columns) {
      int at[Rank];
      TEGULA_UNROLL
      for (int axis = 0; axis < Rank; ++axis) at[axis] = corner[Rank - 1 - axis];
      at[0] += column;
      move(tile.base + Part::plain_offset(0, column), at);
    }
  }
};

/// Starts a load, with zeros outside the tensor. `barrier` must expect `Part::bytes`, whatever the tensor's edges.
/// The corner's last coordinate is a multiple of 16 bytes.
template <class Part, class Tile, int Rank>
TEGULA_DEVICE void tma_load(Part target, const TmaView<Tile, Rank>& source, const int (&corner)[Rank], Barrier barrier,
                            Reuse reuse = Reuse::normal) {
  source.for_each_panel(target, corner, [&](Shared panel, const int (&at)[Rank]) {
    arch::tma_load(panel, source.map, at, barrier.address, reuse);
  });
}

/// The same, into each block of the cluster whose bit is set in `blocks`. Each one's barrier gets the bytes.
template <class Part, class Tile, int Rank>
TEGULA_DEVICE void tma_multicast(Part target, const TmaView<Tile, Rank>& source, const int (&corner)[Rank],
                                 Barrier barrier, uint16_t blocks, Reuse reuse = Reuse::normal) {
  source.for_each_panel(target, corner, [&](Shared panel, const int (&at)[Rank]) {
    arch::tma_multicast(panel, source.map, at, barrier.address, blocks, reuse);
  });
}

/// Brings a tile into L2, ahead of its load.
template <class Tile, int Rank>
TEGULA_DEVICE void tma_prefetch(const TmaView<Tile, Rank>& source, const int (&corner)[Rank],
                                Reuse reuse = Reuse::normal) {
  source.for_each_panel(Tile{}, corner,
                        [&](Shared, const int (&at)[Rank]) { arch::tma_prefetch(source.map, at, reuse); });
}

/// Starts a store that drops what lies outside the tensor. Follow it with `commit_stores`.
template <class Part, class Tile, int Rank>
TEGULA_DEVICE void tma_store(const TmaView<Tile, Rank>& target, const int (&corner)[Rank], Part source,
                             Reuse reuse = Reuse::normal) {
  target.for_each_panel(source, corner,
                        [&](Shared panel, const int (&at)[Rank]) { arch::tma_store(target.map, at, panel, reuse); });
}

/// Like `tma_store`, but adds the tile to what the tensor holds, and rounds each sum.
template <class Part, class Tile, int Rank>
TEGULA_DEVICE void tma_add(const TmaView<Tile, Rank>& target, const int (&corner)[Rank], Part source) {
  static_assert(Half<typename Tile::Element>, "TMA's additions are wrapped for bfloat16 and float16");
  target.for_each_panel(source, corner,
                        [&](Shared panel, const int (&at)[Rank]) { arch::tma_add(target.map, at, panel); });
}

/// Copies of plain bytes, with no tile or swizzle. Addresses and sizes are multiples of 16.
TEGULA_DEVICE void bulk_load(Shared target, const void* source, int bytes, Barrier barrier,
                             Reuse reuse = Reuse::normal) {
  arch::bulk_load(target, source, bytes, barrier.address, reuse);
}

TEGULA_DEVICE void bulk_multicast(Shared target, const void* source, int bytes, Barrier barrier, uint16_t blocks,
                                  Reuse reuse = Reuse::normal) {
  arch::bulk_multicast(target, source, bytes, barrier.address, blocks, reuse);
}

TEGULA_DEVICE void bulk_store(void* target, Shared source, int bytes, Reuse reuse = Reuse::normal) {
  arch::bulk_store(target, source, bytes, reuse);
}

}  // namespace tegula::tile
