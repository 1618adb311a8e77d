// How tiles reach the backward pass's kernels, and leave them.
#pragma once

#include "ssd/gpu_backward/work.h"

namespace tegula::ssd::general_backward {

/// What one step of a kernel works on.
template <int Count>
struct Stage {
  using Tile = SharedTerms<Count, side>;

  Tile left;
  Tile right;
  tile::SharedArray<float> tokens;

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> line(int index) const { return tokens.from(index * side); }

  [[nodiscard]] TEGULA_DEVICE RowValues rows_of(int index) const {
    RowValues values;
    load(values, line(index));
    return values;
  }

  template <class T>
  TEGULA_DEVICE static void start_load(Tile target, tile::Window<T> source, int64_t term_stride) {
    TEGULA_UNROLL
    for (int i = 0; i < Count; ++i, source.corner += term_stride) {
      tile::load_async<block_threads>(target.term(i), source, tile::thread_index());
    }
  }

  /// Tokens past `count` get zeros. Only a whole chunk's lines are aligned.
  TEGULA_DEVICE void start_tokens(const float* source, int count) const {
    constexpr int floats = TokenLine::count * side;
    if (count == side) {
      const tile::SharedTile<float, floats / 4, 4> flat{tokens.base};
      tile::load_async<block_threads>(flat, tile::Window<const float>{source, 4, floats / 4, 4}, tile::thread_index());
      return;
    }
    TEGULA_NO_UNROLL
    for (int i = tile::thread_index(); i < floats; i += block_threads) {
      const bool inside = i % side < count;
      tile::copy_async<4>(tokens.at(i), inside ? source + i : source, inside ? 4 : 0);
    }
  }
};

/// Stages that copies fill ahead of their use. `fetch(stage)` starts the copies of the next step, if there is one. With
/// one stage, only other blocks hide the wait.
template <int Count>
class Ring {
 public:
  static constexpr int most_stages = 6;
  static constexpr int tile_bytes = Stage<Count>::Tile::bytes;
  static constexpr int line_bytes = TokenLine::count * side * sizeof(float);
  static constexpr int stage_bytes = 2 * tile_bytes + line_bytes;

  /// Takes shared memory from `first_byte` on, which is a multiple of 1024.
  TEGULA_DEVICE Ring(int first_byte, int stages) : base_(tile::shared_memory() + first_byte), stages_(stages) {}

  template <class Fetch>
  TEGULA_DEVICE void start(Fetch fetch) {
    tile::sync_block();
    current_ = stages_ - 1;
    TEGULA_NO_UNROLL
    for (int index = 0; index < stages_ - 1; ++index) {
      fetch(stage(index));
      tile::commit_copies();
    }
  }

  /// Ends the use of the stage before, and gives the next.
  template <class Fetch>
  TEGULA_DEVICE Stage<Count> next(Fetch fetch) {
    if (stages_ > 1) wait<most_stages - 2>(stages_ - 2);
    tile::sync_block();
    fetch(stage(current_));
    tile::commit_copies();
    if (stages_ == 1) {
      tile::wait_copies();
      tile::sync_block();
    }
    current_ = current_ + 1 == stages_ ? 0 : current_ + 1;
    return stage(current_);
  }

 private:
  template <int Most>
  TEGULA_DEVICE static void wait(int pending) {
    if constexpr (Most > 0) {
      if (pending < Most) return wait<Most - 1>(pending);
    }
    tile::wait_copies<Most>();
  }

  [[nodiscard]] TEGULA_DEVICE Stage<Count> stage(int index) const {
    const tile::Shared tiles = base_ + 2 * index * tile_bytes;
    return {{tiles}, {tiles + tile_bytes}, {base_ + 2 * stages_ * tile_bytes + index * line_bytes}};
  }

  tile::Shared base_;
  int stages_;
  int current_ = 0;
};

/// sums[m][n] += left[m][k] x right[n][k], or right[k][n] if `Transposed`.
template <bool Transposed, int Count>
TEGULA_DEVICE void multiply_tiles(Square& sums, const Stage<Count>& stage) {
  TEGULA_UNROLL
  for (int k = 0; k < side; k += strip) {
    multiply_add(sums, stage.left.template read<side, strip, warps>(0, k),
                 stage.right.template read<side, strip, 1, Transposed>(0, k));
  }
}

/// A slab's piece of a state in one of the caller's pools.
struct PoolPiece {
  int slot;
  int head;
  int slab;
  int piece;

  template <int Columns, class Visit>
  TEGULA_DEVICE void for_each_inside(const Problem& p, tile::Accumulator<side, Columns, warps>& values, int first,
                                     Visit visit) const {
    for_each(values, [&](Row row, Column column, float& value) {
      const int channel = slab * side + row;
      const int n = piece * side + first + column;
      if (channel < p.head_dim && n < p.state) visit(value, channel, n);
    });
  }

  template <int Columns = side>
  [[nodiscard]] TEGULA_DEVICE auto read(const Problem& p, const View<4>& states, int first = 0) const {
    tile::Accumulator<side, Columns, warps> values{};
    if (slot != no_slot)
      for_each_inside(p, values, first,
                      [&](float& value, int channel, int n) { value = states.load(slot, head, channel, n); });
    return values;
  }

  /// If there is a slot, the whole block puts its state into a tile that has just arrived.
  template <int Count>
  TEGULA_DEVICE void fill(SharedTerms<Count, side> target, const Problem& p, const View<4>& states) const {
    if (slot == no_slot) return;
    TEGULA_NO_UNROLL
    for (int first = 0; first < side; first += strip) {
      Terms<Count, side, strip, warps> terms;
      generate(terms, read<strip>(p, states, first));
      TEGULA_UNROLL
      for (int i = 0; i < Count; ++i) store(target.term(i), terms.terms[i], 0, first);
    }
    tile::sync_block();
  }
};

/// Each warp sends its own rows to global memory through its own rows of `staging`.
template <class T>
TEGULA_DEVICE void store_rows(tile::Window<T> target, const tile::Operand<T, side, side, warps>& values,
                              tile::Shared staging) {
  const tile::SharedTile<T, side, side> rows{staging};
  const int top = tile::thread_index() / tile::warp_size * strip;
  tile::sync_warp();
  store(rows, values);
  tile::sync_warp();
  tile::store<tile::warp_size>(target.moved(top, 0), rows.template part<strip, side>(top, 0), tile::lane_index());
}

/// A gradient of [row, token, head or group, column].
struct TokenGradient {
  View<4> view;
  int columns;
  bool is_wide;  ///< It has a 16-bit type, and rows that are aligned to 16 bytes.

  /// One term goes with bfloat16, and two with the other types.
  template <int Count>
  TEGULA_DEVICE void write(Square& values, int row, const Segment& segment, int third, int first,
                           tile::Shared staging) const {
    if (is_wide) {
      using T = std::conditional_t<Count == 1, bf16, f16>;
      tile::Operand<T, side, side, warps> rounded;
      convert(rounded, values);
      store_rows<T>({view.at<T>(row, segment.begin, third) + first, view.strides[1], segment.count, columns - first},
                    rounded, staging);
      return;
    }
    const int64_t corner = view.offset(row, segment.begin, third, first);
    const auto write_as = [&]<class T>() {
      for_each(values, [&](Row token, Column column, float value) {
        T* target = view.at<T>() + corner + token * view.strides[1] + column * view.strides[3];
        if (token < segment.count && first + column < columns) *target = from_float<T>(value);
      });
    };
    if constexpr (Count == 1) {
      write_as.template operator()<bf16>();
    } else {
      view.dtype == DType::f16 ? write_as.template operator()<f16>() : write_as.template operator()<float>();
    }
  }
};

using FloatTwins = tile::Vector<float, 2>;

/// Writes the rows of a segment's tokens to a square of `unit_sums`.
template <int Columns>
TEGULA_DEVICE void store_sums(float* corner, int count, tile::Accumulator<side, Columns, warps>& sums) {
  for_each_pair(sums, [&](Row token, Column column, float first, float second) {
    if (token < count)
      tile::store_global(reinterpret_cast<FloatTwins*>(corner + token * side + column), FloatTwins{first, second});
  });
}

}  // namespace tegula::ssd::general_backward
