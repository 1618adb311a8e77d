// out[tokens, outputs] = x[tokens, depth] @ weight[outputs, depth]^T, where x and out are bfloat16 and the weight is
// FP8 with a float32 scale for each 128 x 128 block. docs/tile-guide.md walks through it.
#pragma once

#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

namespace example {

using namespace tegula;
using namespace tegula::tile;

/// A block is one warpgroup, and computes 64 outputs of 64 tokens. It computes their transpose, weight @ x^T, because
/// only the left factor of a product may come from registers, where the weight is converted.
struct Fp8Matmul {
  static constexpr int threads = warpgroup_size;
  static constexpr int side = 64;   // Of a block's part of out.
  static constexpr int step = 128;  // Along the depth: one scale.
  static constexpr int stages = 3;
  using XTile = SharedTile<bf16, side, step>;
  using WeightTile = SharedTile<e4m3, side, step>;
  static constexpr int stage_bytes = XTile::bytes + WeightTile::bytes;

  Window<const bf16> x;
  Window<const e4m3> weight;
  Window<const float> scales;
  Window<bf16> out;

  TEGULA_DEVICE static XTile x_tile(int turn) { return {shared_memory() + turn % stages * stage_bytes}; }
  TEGULA_DEVICE static WeightTile weight_tile(int turn) { return {x_tile(turn).base + XTile::bytes}; }

  TEGULA_DEVICE void operator()() const {
    const int token = block_index() / ceil_div(out.columns, side) * side;
    const int output = block_index() % ceil_div(out.columns, side) * side;

    // Whatever lies past an edge arrives as zeros, so ragged sizes and the last turns need no code of their own.
    const auto fetch = [&](int turn) {
      load_async<threads>(x_tile(turn), x.moved(token, turn * step), thread_index());
      load_async<threads>(weight_tile(turn), weight.moved(output, turn * step), thread_index());
      commit_copies();
    };
    for (int turn = 0; turn < stages - 1; ++turn) fetch(turn);

    Accumulator<side, side, warpgroup_warps> total{};
    for (int turn = 0; turn < ceil_div(x.columns, step); ++turn) {
      wait_copies<stages - 2>();  // This thread's share of the turn has landed,
      fence_shared_for_async();   // the tensor cores can see it,
      sync_block();               // and so it is for all threads. All have also left the stage of the turn before.
      fetch(turn + stages - 1);

      Operand<bf16, side, step, warpgroup_warps> weights;
      load_converted(weights, weight_tile(turn));
      Accumulator<side, side, warpgroup_warps> sums;
      start_product(sums, weights, transposed(x_tile(turn)), false);
      commit_products();
      const float scale = scales.load(output / step, turn);
      wait_products(sums);
      for_each(total, [&](Row row, Column column, float& value) { value += scale * sums(row, column); });
    }

    const Window<bf16> part = out.moved(token, output);
    for_each(total, [&](int row, int column, float value) { part.store(column, row, from_float<bf16>(value)); });
  }
};

/// Queues the product of dense, row-major matrices. x and the weight are aligned to 16 bytes.
inline void fp8_matmul(bf16* out, const bf16* x, const e4m3* weight, const float* scales, int tokens, int outputs,
                       int depth, void* stream = nullptr) {
  if (depth % 16 != 0)
    throw InvalidArgument("fp8_matmul: depth must be a multiple of 16, found " + std::to_string(depth));
  using Kernel = Fp8Matmul;
  const int turns = ceil_div(depth, Kernel::step);
  const Kernel kernel{.x = {x, depth, tokens, depth},
                      .weight = {weight, depth, outputs, depth},
                      .scales = {scales, turns, ceil_div(outputs, Kernel::step), turns},
                      .out = {out, outputs, tokens, outputs}};
  launch(kernel, {.blocks = int64_t{ceil_div(tokens, Kernel::side)} * ceil_div(outputs, Kernel::side),
                  .shared_bytes = Kernel::stages * Kernel::stage_bytes,
                  .stream = stream});
}

}  // namespace example
