// The main kernel's storer warp writes each slab's dx, and each run's dB and dC.
#pragma once

#include "ssd/sm90_backward/block.h"

namespace tegula::ssd::sm90::backward {

/// A thread can wait only for its own stores; `elect_lane` picks the same lane each time.
template <class Block>
class Storer {
 public:
  TEGULA_DEVICE explicit Storer(const Block& block) : block_(block) {}

  TEGULA_DEVICE void run() const {
    Block::for_each_turn(Block::weighed(), [&](Cursor at, const Progress& progress) {
      const Place place = Block::turn(at).uniform_place();
      const bool is_slab = progress.slabs_left > 0;
      const bool is_plain = is_slab && !progress.shares_frame(block_.problem.length - place.token);
      Block::done().wait(at);
      fence_shared_for_async();  // For the halves' stores, on their behalf.
      if (is_plain) {
        store_whole(0, place, Block::dx_tile(at, 0));
        store_whole(0, {place.row, place.token + half_tokens, place.head, place.channel}, Block::dx_tile(at, 1));
      } else if (is_slab || place.channel == no_part) {
        store_tiles(at, place, progress);
      }
      sync_warp();
      if (!elect_lane()) return;
      commit_stores();
      wait_stores_read();
      Block::stored()[at].arrive();
    });
  }

 private:
  using T = typename Block::Element;
  using HalfTile = typename Block::HalfTile;

  TEGULA_DEVICE void store_tiles(Cursor at, const Place& place, const Progress& progress) const {
    const bool is_slab = progress.slabs_left > 0;
    TEGULA_NO_UNROLL
    for (int index = 0; index < (is_slab ? 2 : Block::group_tiles); ++index) {
      const int half = index % 2;
      const Place corner{place.row, place.token + half * half_tokens, place.head,
                         is_slab ? place.channel : index / 4 * HalfTile::columns};
      store_half(is_slab ? 0 : 1 + index / 2 % 2, corner,
                 is_slab ? Block::dx_tile(at, half) : Block::group_tile(at, index), progress.begin - half * half_tokens,
                 progress.end - half * half_tokens);
    }
  }

  TEGULA_DEVICE void store_whole(int output, const Place& corner, HalfTile tile) const {
    if (!elect_lane()) return;
    const int at[] = {corner.row, corner.token, corner.head, corner.channel};
    block_.adds&& output == 0 ? tma_add(block_.outputs[output], at, tile) : tma_store(block_.outputs[output], at, tile);
  }

  // Rows [begin, end) of the tile go to `Block::outputs[output]`.
  TEGULA_DEVICE void store_half(int output, const Place& corner, HalfTile tile, int begin, int end) const {
    const BackwardProblem& problem = block_.problem;
    const bool adds = block_.adds && output == 0;
    if (end <= 0) return;
    // TMA cuts a tile only at the tensor's edge.
    if (begin > 0 || (end < half_tokens && corner.token + end < problem.length)) {
      const View<4>& view = output == 0 ? problem.dx : output == 1 ? problem.dB : problem.dC;
      const int columns = (output == 0 ? problem.head_dim : problem.state) - corner.channel;
      store_rows({corner.in<T>(view), view.strides[1], smaller(end, int{half_tokens}), columns}, tile, larger(begin, 0),
                 adds);
    } else {
      store_whole(output, corner, tile);
    }
  }

  // The window's rows are aligned to 16 bytes, and a multiple of that long.
  TEGULA_DEVICE static void store_rows(Window<T> target, HalfTile tile, int first_row, bool adds) {
    using Piece = Vector<uint32_t, 4>;
    constexpr int row_pieces = HalfTile::columns / 8;
    const int column = lane_index() % row_pieces * 8;
    if (column >= target.columns) return;
    TEGULA_NO_UNROLL
    for (int row = first_row + lane_index() / row_pieces; row < target.rows; row += warp_size / row_pieces) {
      auto* address = reinterpret_cast<Piece*>(target.at(row, column));
      auto piece = load_shared<Piece>(tile.at(row, column));
      if (adds) {
        const Piece old = load_global(address);
        TEGULA_UNROLL
        for (int i = 0; i < 4; ++i) {
          const FloatPair a = unpack<T>(old[i]);
          const FloatPair b = unpack<T>(piece[i]);
          piece[i] = pack<T>(a.first + b.first, a.second + b.second);
        }
      }
      store_global(address, piece);
    }
  }

  const Block& block_;
};

}  // namespace tegula::ssd::sm90::backward
