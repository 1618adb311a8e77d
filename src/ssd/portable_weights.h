// What dt makes of a head's tokens.
#pragma once

#include "tegula/math/integer.h"
#include "tegula/math/split_factor.h"
#include "tegula/tile/tile.h"

#include "ssd/problem.h"
#include "ssd/range.h"

namespace tegula::ssd::portable {

constexpr int square = 16;  ///< The side of the smallest register tile.
constexpr int chunk = 2 * square;

/// Whether each two intakes are kept as a `SplitFactor`, by which x is multiplied without being unpacked.
template <class T>
constexpr bool splits_intakes = !needs_scaling<T> && !TEGULA_CDNA;

/// Without output, the state decays only once in two chunks, unless its unit changes with each anyway.
template <class T, bool WithOutput>
constexpr int span = WithOutput || needs_scaling<T> ? chunk : 2 * chunk;

/// Rings in shared memory, with an entry for each token. c is the running sum of log2 decays from the start of the
/// token's span.
struct Weights {
  static constexpr int tokens = 8 * chunk;
  static constexpr int bytes = 4 * tokens * sizeof(float);

  tile::SharedArray<float> steps;  ///< d

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> sums() const { return steps.from(tokens); }  ///< c

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> decays() const { return steps.from(3 * tokens); }  ///< 2^c

  /// d * 2^(the last c - c): how much of a token is in the state at its span's end.
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> intakes() const { return steps.from(2 * tokens); }

  [[nodiscard]] TEGULA_DEVICE Weights from(unsigned token) const { return {steps.from(token % tokens)}; }
};

/// One warp's work on the weights of two chunks. It loads their dt long before it needs it.
class Weigher {
 public:
  static constexpr int tokens = 2 * chunk;

  /// `start` is the offset of the head's first token.
  TEGULA_DEVICE void load(const View<3>& dt, int64_t start, int first, int end) {
    const auto load_as = [&]<class Bits>(const Bits* data) {
      TEGULA_UNROLL
      for (int i = 0; i < run; ++i) {
        const unsigned token = smaller(first + tile::lane_index() * run + i, end - 1);
        dt_[i] = tile::load_global(data + start + dt.offset(0, token));
      }
    };
    dt.dtype == DType::f32 ? load_as(dt.at<uint32_t>()) : load_as(dt.at<uint16_t>());
  }

  /// Tokens past `count` have no step, and so no decay.
  template <class T, int Span>
  TEGULA_DEVICE void write(Weights target, const Problem& p, float a, float bias, int count) const {
    constexpr int span_lanes = Span / run;
    using Run = tile::Vector<float, run>;
    const int lane = tile::lane_index();

    Run step;
    Run sum;
    float total = 0;
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) {
      const float any_step = p.step_rule(p.dt.widen(dt_[i]) + bias);
      const bool exists = lane * run + i < count;
      step[i] = exists ? any_step : 0.0F;
      total += exists ? log2_decay(any_step, a) : 0.0F;
      sum[i] = total;
    }
    float before = 0;  // The sum over the span's lanes below this one.
    TEGULA_UNROLL
    for (int bit = 1; bit < span_lanes; bit *= 2) {
      const float other = tile::shuffle_xor(total, bit);
      if ((lane & bit) != 0) before += other;
      total += other;
    }
    total = tile::shuffle(before + sum[run - 1], lane | (span_lanes - 1));  // With the bits of the last c.
    Run intake;
    Run decay;
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) {
      sum[i] += before;
      intake[i] = step[i] * power_of_two(total - sum[i]);
      decay[i] = power_of_two(sum[i]);
    }
    if constexpr (splits_intakes<T>) intake = std::bit_cast<Run>(SplitFactor<T>::of(intake[0], intake[1]));
    tile::store_shared(target.decays().at(lane * run), decay);
    tile::store_shared(target.steps.at(lane * run), step);
    tile::store_shared(target.sums().at(lane * run), sum);
    tile::store_shared(target.intakes().at(lane * run), intake);
  }

 private:
  static constexpr int run = tokens / tile::warp_size;

  uint32_t dt_[run];
};

}  // namespace tegula::ssd::portable
