// What dt makes of a head's tokens. One warp works it out for itself, several chunks at a time, since the chain from
// the load through the shuffles takes as long for four chunks as for one.
#pragma once

#include "tegula/tile/tile.h"

#include "ssd/problem.h"

namespace tegula::ssd::portable {

constexpr int square = 16;  ///< The side of the smallest register tile.
constexpr int chunk = 2 * square;

/// Arrays in shared memory, with an entry for each token. c is the running sum of log2 decays from its chunk's start.
struct Weights {
  static constexpr int tokens = 4 * chunk;
  static constexpr int bytes = 3 * tokens * sizeof(float);

  tile::SharedArray<float> steps;  ///< d

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> sums() const { return steps.from(tokens); }  ///< c

  /// d * 2^(c[31] - c): how much of a token is in the state at its chunk's end.
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> intakes() const { return steps.from(2 * tokens); }

  [[nodiscard]] TEGULA_DEVICE Weights from(int token) const { return {steps.from(token)}; }

  /// Fills the arrays for the tokens from `first` on. Those from `end` on have no step, and so no decay.
  TEGULA_DEVICE void fill(const Problem& p, int row, int head, int first, int end) const {
    constexpr int run = tokens / tile::warp_size;
    constexpr int chunk_lanes = chunk / run;
    using Run = tile::Vector<float, run>;
    const int lane = tile::lane_index();
    const int own = first + lane * run;

    uint32_t dt[run];
    const int64_t start = p.dt.offset(row, 0, head);
    const auto load = [&]<class Bits>(const Bits* data) {
      TEGULA_UNROLL
      for (int i = 0; i < run; ++i) {
        const Bits* address = data + start + p.dt.offset(0, smaller(own + i, end - 1));
        dt[i] = tile::load_global(address);
        if (end - own > tokens + i) tile::prefetch_global(address + p.dt.offset(0, tokens));
      }
    };
    p.dt.dtype == DType::f32 ? load(p.dt.at<uint32_t>()) : load(p.dt.at<uint16_t>());
    const uint32_t a_bits = p.A.load_bits(head);
    const float bias = p.dt_bias ? p.dt_bias.load(head) : 0.0F;
    const float a = p.A.widen(a_bits);

    Run step;
    Run sum;
    float total = 0;
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) {
      const float any_step = p.step_rule(p.dt.widen(dt[i]) + bias);
      step[i] = own + i < end ? any_step : 0.0F;
      total += own + i < end ? log2_decay(any_step, a) : 0.0F;
      sum[i] = total;
    }
    float before = 0;  // The sum over the chunk's lanes below this one.
    TEGULA_UNROLL
    for (int bit = 1; bit < chunk_lanes; bit *= 2) {
      const float other = tile::shuffle_xor(total, bit);
      if ((lane & bit) != 0) before += other;
      total += other;
    }
    total = tile::shuffle(before + sum[run - 1], lane | (chunk_lanes - 1));  // With the bits that c[31] has.
    Run intake;
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) {
      sum[i] += before;
      intake[i] = step[i] * power_of_two(total - sum[i]);
    }
    tile::store_shared(steps.at(lane * run), step);
    tile::store_shared(sums().at(lane * run), sum);
    tile::store_shared(intakes().at(lane * run), intake);
  }
};

}  // namespace tegula::ssd::portable
