// The masker warpgroup works out how a chunk's tokens reach each other:
//
//   mask[i][j] = (C[i] . B[j]) * 2^(c[i] - c[j]) * d[j]   for j <= i, else 0.
//
// The dot products are the same for every head of a group, so they stay in registers for all the block's masks.
#pragma once

#include "ssd/range.h"
#include "ssd/sm90/block.h"

namespace tegula::ssd::sm90 {

template <class Block>
class Masker {
 public:
  TEGULA_DEVICE explicit Masker(const Block& block) : block_(block) {}

  TEGULA_DEVICE void run() const {
    if constexpr (Block::has_output) clear_masks();
    Block::await_barriers();
    for (Chunks<Block> chunks(block_); chunks.any(); chunks.next_run()) {
      do {
        if constexpr (!Block::has_output) {
          await_tiles(chunks);
        } else if (std::min(chunks.span.slabs, block_.schedule.masks()) == 1) {
          write_masks<1>(chunks);
        } else {
          write_masks<max_width>(chunks);
        }
        sync_warp();
        if (elect_lane()) {
          Block::masked()[chunks.stage].arrive();
          Block::done()[chunks.stage].arrive();
        }
      } while (chunks.next_chunk());
    }
  }

 private:
  using T = typename Block::Element;
  using Dots = Accumulator<chunk_tokens, chunk_tokens, warpgroup_warps>;
  using PerToken = PerRow<chunk_tokens, warpgroup_warps>;
  using Square = Accumulator<chunk_tokens, mask_square, warpgroup_warps>;
  using MaskSquare = Operand<T, chunk_tokens, mask_square, warpgroup_warps>;
  static constexpr int squares = chunk_tokens / mask_square;
  static constexpr int barrier_name = 1;
  static constexpr bool roomy = Block::state <= 128;

  // What a lane needs of a head's weights. The first head's are loaded ahead of the product, if there is room.
  struct Inputs {
    PerToken later;                  // c[i]
    PerColumn<mask_square> earlier;  // c[j], on the diagonal
    PerColumn<mask_square> step;     // d[j], on the diagonal
    Vector<float, squares> square_ends;
    PerColumn<chunk_tokens - mask_square> carried_step;
    float step_scale;
  };

  template <class Tile>
  TEGULA_DEVICE static void clear_rows(Tile tile, int first_row) {
    using Zeros = Vector<typename Tile::Element, 8>;
    const int thread = thread_index() % warpgroup_size;
    TEGULA_NO_UNROLL
    for (int piece = first_row * (Tile::columns / 8) + thread; piece < Tile::bytes / 16; piece += warpgroup_size) {
      store_shared(tile.at(piece / (Tile::columns / 8), piece % (Tile::columns / 8) * 8), Zeros{});
    }
  }

  // Squares above the diagonal are never written again. The fence after a thread's first mask covers these too.
  TEGULA_DEVICE void clear_masks() const {
    for (int stage = 0; stage < block_.stages; ++stage) {
      for (int mask = 0; mask < block_.schedule.masks(); ++mask) clear_rows(block_.mask_tile({stage}, mask), 0);
    }
  }

  // The rows past a short chunk belong to another sequence. A zero weight would not stop their Inf or NaN.
  TEGULA_DEVICE void await_tiles(const Chunks<Block>& chunks) const {
    Block::loaded().wait(chunks.stage);
    if (chunks.count() == chunk_tokens) return;
    clear_rows(block_.b_tile(chunks.stage), chunks.count());
    for (int slab = 0; slab < chunks.span.slabs; ++slab) clear_rows(block_.x_tile(chunks.stage, slab), chunks.count());
    fence_shared_for_async();
    sync_threads(barrier_name, warpgroup_size);
  }

  template <int Masks>
  TEGULA_DEVICE void write_masks(const Chunks<Block>& chunks) const {
    Block::weighed().wait(chunks.weights);
    Inputs inputs;
    if constexpr (roomy) inputs = load_inputs(Block::weights(chunks.weights, 0));

    Dots dots;
    await_tiles(chunks);
    start_product(dots, block_.c_tile(chunks.stage), transposed(block_.b_tile(chunks.stage)), false);
    commit_products();
    wait_products(dots);

    // This warp's square on the diagonal takes the place of the last square, which no other warp needs.
    Square diagonal;
    for_each(diagonal, [&](Row i, Column j, float& dot) {
      TEGULA_UNROLL
      for (int index = 0; index < squares; ++index) {
        const float candidate = dots(i, shifted<mask_square>(j, index));
        dot = index == 0 || index <= strip_ ? candidate : dot;
      }
    });

    const PerToken scale = row_scales(dots, diagonal);

    TEGULA_UNROLL
    for (int mask = 0; mask < Masks; ++mask) {
      const Weights weights = Block::weights(chunks.weights, mask);
      if (!roomy || mask > 0) inputs = load_inputs(weights);
      if constexpr (needs_scaling<T>) write_scales(weights, inputs, scale);
      write_strip(block_.mask_tile(chunks.stage, mask), dots, diagonal, inputs, scale);
    }
    fence_shared_for_async();
  }

  // What each row of the dots is to be divided by. A lane's sum stands for its largest value.
  [[nodiscard]] TEGULA_DEVICE PerToken row_scales(const Dots& dots, const Square& diagonal) const {
    PerToken scale = {};
    if constexpr (needs_scaling<T>) {
      diagonal.for_each([&](Row i, Column j) { scale[i] += j <= i % mask_square ? fabsf(diagonal(i, j)) : 0; });
      TEGULA_UNROLL
      for (int index = 0; index < squares - 1; ++index) {
        if (index >= strip_) continue;
        diagonal.for_each([&](Row i, Column j) { scale[i] += fabsf(dots(i, shifted<mask_square>(j, index))); });
      }
      reduce_copies(scale, Max{});
    }
    for_each(scale, [](Row, float& value) { value = needs_scaling<T> ? scale_for<14>(value) : 1; });
    return scale;
  }

  // Two rows have a scale and a decay each. The four lanes that hold copies store one value each, without a branch.
  TEGULA_DEVICE static void write_scales(Weights weights, Inputs inputs, const PerToken& scale) {
    static_assert(Dots::Rows::slots == 2 && Dots::Rows::peers == 3);
    int row = 0;
    float whole = 0;
    float later = 0;
    for_each(inputs.later, [&](Row i, float value) {
      if (i.slot > (lane_index() & 1)) return;
      row = i;
      whole = scale[i] * inputs.step_scale;
      later = value;
    });
    const bool is_decay = (lane_index() & 2) != 0;
    store_shared((is_decay ? weights.decay() : weights.mask_scale()).at(row),
                 is_decay ? power_of_two(later) * inverse_of_scale(whole) : whole);
  }

  [[nodiscard]] TEGULA_DEVICE Inputs load_inputs(Weights weights) const {
    Inputs inputs{.earlier = weights.log_decay().per_column<mask_square>(strip_),
                  .step = weights.step().per_column<mask_square>(strip_),
                  .square_ends = load_shared<Vector<float, squares>>(weights.square_ends()),
                  .carried_step = weights.carried_step().per_column<chunk_tokens - mask_square>(),
                  .step_scale = needs_scaling<T> ? load_shared<float>(weights.step_scale()) : 1};
    for_each(inputs.later, [&](Row i, float& value) { value = load_shared<float>(weights.log_decay().at(i)); });
    return inputs;
  }

  // Left of the diagonal, the decay from j to i is the product of two that meet at the end of j's square, so that it
  // takes no exponential for each element.
  TEGULA_DEVICE void write_strip(typename Block::MaskTile target, const Dots& dots, const Square& diagonal,
                                 const Inputs& inputs, const PerToken& scale) const {
    MaskSquare part;
    generate(part, [&](Row i, Column j) {
      const float value = diagonal(i, j) * inputs.step[j] * power_of_two(inputs.later[i] - inputs.earlier[j]);
      return j <= i % mask_square ? value * inverse_of_scale(scale[i]) : 0;
    });
    store(target, part, 0, strip_ * mask_square);
    TEGULA_UNROLL
    for (int index = 0; index < squares - 1; ++index) {
      PerToken decay;
      for_each(decay, [&](Row i, float& value) {
        value = power_of_two(inputs.later[i] - inputs.square_ends[index]) * inverse_of_scale(scale[i]);
      });
      generate(part, [&](Row i, Column column) {
        const Column j = shifted<mask_square>(column, index);
        return dots(i, j) * inputs.carried_step[j] * decay[i];
      });
      if (index < strip_) store(target, part, 0, index * mask_square);
    }
  }

  const Block& block_;
  int strip_ = warp_index() % warpgroup_warps;
};

}  // namespace tegula::ssd::sm90
