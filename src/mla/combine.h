// The kernel that follows a split decode: it combines each row's parts in a fixed order, and writes padding rows.
#pragma once

#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/partials.h"

namespace tegula::mla {

/// A lane takes a run of 8 columns, and every `ways`-th part. The lanes with one run are in one warp.
template <class T>
struct Combine {
  static constexpr int threads = 256;
  static constexpr int blocks_per_multiprocessor = 3;
  static constexpr int run = 8;
  static constexpr int depth = 4;  ///< Parts whose loads a lane has in flight.

  using Run = tile::Vector<uint32_t, run / 2>;

  Problem problem;
  Partials partials;
  Divider by_heads;
  Divider by_queries;
  int ways_log2;
  int row_threads_log2;

  struct Sums {
    Softmax softmax;
    float values[run] = {};

    TEGULA_DEVICE void raise(float top) {
      const float factor = softmax.raise(top);
      TEGULA_UNROLL
      for (int i = 0; i < run; ++i) values[i] *= factor;
    }
  };

  TEGULA_DEVICE void operator()() const {
    using namespace tile;
    allow_next_grid();
    wait_for_previous_grid();
    const int64_t end = int64_t{partials.rows} << row_threads_log2;
    for (int64_t thread = block_index() * threads + thread_index(); thread < end; thread += block_count() * threads) {
      const int warp_runs = warp_size >> ways_log2;
      const int row_warp = static_cast<int>(thread & ((1 << row_threads_log2) - 1)) / warp_size;
      combine(static_cast<int>(thread >> row_threads_log2),
              (row_warp * warp_runs + (lane_index() & (warp_runs - 1))) * run, (lane_index() << ways_log2) / warp_size);
    }
  }

  TEGULA_DEVICE void combine(int row, int column, int way) const {
    using namespace tile;
    const Partials::Chain chain = load_global(partials.chains + row);
    const auto [token, head] = by_heads.divide(partials.first_row + row);
    const auto [request, query] = by_queries.divide(token);
    const QueryRange owned = problem.owned_queries();
    auto* out = reinterpret_cast<Run*>(problem.out.at<T>(request, query, head, column));

    Sums sums;
    if (query >= owned.begin && query < owned.end) {
      if (chain.step == 0) return;
      const int homes = chain.has_prefix != 0 && partials.homes > partials.rows ? 2 : 1;
      TEGULA_NO_UNROLL
      for (int index = 0; index < homes; ++index) {
        const int home = row + index * partials.rows;
        add_chain(sums, index == 0 ? chain : load_global(partials.chains + home), home, out, column, way);
      }
    }
    for (int bit = warp_size >> ways_log2; bit < warp_size; bit *= 2) {
      sums.raise(shuffle_xor(sums.softmax.base, bit));
      sums.softmax.sum += shuffle_xor(sums.softmax.sum, bit);
      TEGULA_UNROLL
      for (int i = 0; i < run; ++i) sums.values[i] += shuffle_xor(sums.values[i], bit);
    }
    if (way != 0) return;
    const float normalizer =
        column == 0 ? problem.finish_row(sums.softmax, request, query, head) : problem.normalizer(sums.softmax, head);
    Run result;
    TEGULA_UNROLL
    for (int i = 0; i < run / 2; ++i)
      result[i] = pack<T>(sums.values[2 * i] * normalizer, sums.values[2 * i + 1] * normalizer);
    store_global(out, result);
  }

  TEGULA_DEVICE void add_chain(Sums& sums, const Partials::Chain& chain, int home, const Run* out, int column,
                               int way) const {
    // Starts that do not ascend can leave a chain unwritten, so it is kept in bounds.
    const int step = std::clamp(chain.step, 1, partials.slots);
    const int first = std::clamp(chain.second, partials.rows, partials.slots) - step;  // Stands for the home.
    const int last = chain.last < chain.second ? first : std::min(chain.last, partials.slots - 1);
    const int side = 2 * column >= partials.width ? 1 : 0;
    TEGULA_NO_UNROLL
    for (int64_t next = first + int64_t{way} * step; next <= last;) {
      Partials::Header headers[depth];
      Run runs[depth];
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i, next += int64_t{step} << ways_log2) {
        const int slot = next == first ? home : static_cast<int>(next);
        headers[i] = {-infinity, {}, 0};
        runs[i] = {};
        if (next > last) continue;
        headers[i] = tile::load_global(partials.headers + slot);
        runs[i] = tile::load_global(
            slot < partials.rows ? out : reinterpret_cast<const Run*>(partials.values(slot) + column));
      }
      float top = -infinity;
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) top = fmaxf(top, headers[i].score);
      sums.raise(top);
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) {
        const float weight =
            sums.softmax.add(headers[i].score) * (side == 0 ? headers[i].scales[0] : headers[i].scales[1]);
        TEGULA_UNROLL
        for (int pair = 0; pair < run / 2; ++pair) {
          const FloatPair values = unpack<f16>(runs[i][pair]);
          sums.values[2 * pair] += weight * values.first;
          sums.values[2 * pair + 1] += weight * values.second;
        }
      }
    }
  }
};

}  // namespace tegula::mla
