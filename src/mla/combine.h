// The kernel that follows a split decode: it combines each row's parts in a fixed order, and writes padding rows.
#pragma once

#include <algorithm>

#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/partials.h"

namespace tegula::mla {

/// A task is a slice of a row's columns, and one warp does it. The more parts a row has, the more `ways` the warp's
/// lanes are divided among them, and the more slices the row needs. Only the device knows how many that is, so each
/// lane looks at one possible task, and the warp then does those that exist.
///
/// Instructions, not bytes, are the limit here. Lanes therefore work out the parts' weights side by side.
template <class T>
struct Combine {
  static constexpr int warps = 4;
  static constexpr int threads = warps * tile::warp_size;
  static constexpr int blocks_per_multiprocessor = 5;
  static constexpr int run = 8;    ///< A lane's columns.
  static constexpr int depth = 8;  ///< Parts whose loads a lane has in flight.
  static constexpr int max_ways_log2 = 3;
  static constexpr int lane_headers = (depth << max_ways_log2) / tile::warp_size;

  using Run = tile::Vector<uint32_t, run / 2>;

  Problem problem;
  Partials partials;
  Divider by_heads;
  Divider by_rows;
  int most_ways_log2;
  int skew;  ///< Between the rows of a warp's tasks, which keeps the slices of one row on different warps.

  /// A row's parts: `own` of them from its first chain, then those of its prefix.
  struct Parts {
    int count;
    int own;
    int second;
    int step;
    int prefix_second;
    int prefix_step;
  };

  struct Task {
    int row;
    int slice;
    Parts parts;
    T* out;
  };

  /// Each slice lies in one half of the columns.
  TEGULA_HOST_DEVICE static int slices(int width, int ways_log2) {
    return 2 * static_cast<int>(ceil_div(static_cast<unsigned>(width / 2 << ways_log2), run * tile::warp_size));
  }

  TEGULA_DEVICE void operator()() const {
    using namespace tile;
    allow_next_grid();
    const int warp = block_index() * warps + warp_index();
    const auto [slice, turn] = by_rows.divide(lane_index() * block_count() * warps + warp);
    const int row = by_rows.divide(turn + slice * skew).remainder;
    const Place place = place_of(row);
    const auto out = reinterpret_cast<uintptr_t>(problem.out.at<T>(place.request, place.query, place.head));
    const bool possible = slice < slices(partials.width, most_ways_log2);
    wait_for_previous_grid();

    const Parts parts = possible ? parts_of(row, place.query) : Parts{-1, 0, 0, 0, 0, 0};
    uint64_t open = ballot(parts.count >= 0 && slice < slices(partials.width, ways_log2(parts.count)));
    TEGULA_NO_UNROLL
    for (int lane = 0; open != 0; ++lane, open >>= 1) {
      if ((open & 1) == 0) continue;
      const auto from = [&](auto value) { return shuffle(value, lane); };
      work({from(row),
            from(slice),
            {from(parts.count), from(parts.own), from(parts.second), from(parts.step), from(parts.prefix_second),
             from(parts.prefix_step)},
            reinterpret_cast<T*>(from(out))});  // NOLINT(performance-no-int-to-ptr)
    }
  }

  [[nodiscard]] TEGULA_DEVICE Place place_of(int row) const {
    const auto [token, head] = by_heads.divide(partials.first_row + row);
    const auto [request, query] = problem.by_queries.divide(token);
    return {request, query, head};
  }

  [[nodiscard]] TEGULA_DEVICE int ways_log2(int parts) const {
    return smaller((parts > depth ? 1 : 0) + (parts > 2 * depth ? 1 : 0) + (parts > 4 * depth ? 1 : 0), most_ways_log2);
  }

  /// Starts that do not ascend can leave a chain unwritten, so its length is bounded here, and its slots when they are
  /// used.
  [[nodiscard]] TEGULA_DEVICE int length_of(const Partials::Chain& chain) const {
    const float span = static_cast<float>(chain.last) - static_cast<float>(chain.second);
    const float later = quick_divide(span, static_cast<float>(larger(chain.step, 1)));
    return span < 0 ? 1 : 2 + static_cast<int>(fminf(later + 0.5F, Partials::max_chain));
  }

  /// A padding row has no parts, and a finished row has -1.
  [[nodiscard]] TEGULA_DEVICE Parts parts_of(int row, int query) const {
    const bool prefixes = partials.homes > partials.rows;
    const Partials::Chain chain = tile::load_global(partials.chains + row);
    const Partials::Chain prefix = tile::load_global(partials.chains + row + (prefixes ? partials.rows : 0));
    const QueryRange owned = problem.owned_queries();
    const int own = length_of(chain);
    int count = chain.step == 0 ? -1 : own + (prefixes && chain.has_prefix != 0 ? length_of(prefix) : 0);
    if (query < owned.begin || query >= owned.end) count = 0;
    return {count, own, chain.second, chain.step, prefix.second, prefix.step};
  }

  [[nodiscard]] TEGULA_DEVICE int slot_of(const Task& task, int part) const {
    const Parts& parts = task.parts;
    const bool own = part < parts.own;
    const auto link = static_cast<unsigned>(own ? part : part - parts.own);
    if (link == 0) return own ? task.row : task.row + partials.rows;
    const unsigned slot =
        (own ? parts.second : parts.prefix_second) + (link - 1) * (own ? parts.step : parts.prefix_step);
    return within(static_cast<int>(slot), partials.rows, partials.slots - 1);
  }

  TEGULA_DEVICE void work(const Task& task) const {
    using namespace tile;
    const int log2 = ways_log2(task.parts.count);
    const int way_lanes = warp_size >> log2;
    const int way = (lane_index() << log2) / warp_size;
    const int side = task.slice & 1;
    const int half = partials.width / 2;
    const int in_half = ((task.slice >> 1) * way_lanes + (lane_index() & (way_lanes - 1))) * run;
    const int column = side * half + smaller(in_half, half - run);

    Softmax softmax;  // All lanes have its base, and each a share of its sum.
    float top = -infinity;
    float sums[run] = {};
    TEGULA_NO_UNROLL
    for (int first = 0; first < task.parts.count; first += depth << log2) {
      const int count = smaller(task.parts.count - first, depth << log2);
      int slots[lane_headers];
      Partials::Header headers[lane_headers];
      TEGULA_UNROLL
      for (int i = 0; i < lane_headers; ++i) {
        const int part = i * warp_size + lane_index();
        slots[i] = slot_of(task, first + smaller(part, count - 1));
        headers[i] = load_global(partials.headers + slots[i]);
        if (partials.tops != nullptr) top = fmaxf(top, load_global(partials.tops + slots[i]));
      }

      // Parts past the end repeat the last one, without weight.
      const auto of_part = [&](const auto(&held)[lane_headers], int turn) {
        return shuffle(turn << log2 < warp_size ? held[0] : held[lane_headers - 1], ((turn << log2) + way) % warp_size);
      };
      const f16* later = partials.values(0) + column;
      Run runs[depth];
      TEGULA_UNROLL
      for (int turn = 0; turn < depth; ++turn) {
        if (turn << log2 >= count) break;
        const int slot = of_part(slots, turn);
        const void* source = later + int64_t{slot} * partials.width;
        runs[turn] = load_global(static_cast<const Run*>(slot < partials.rows ? task.out + column : source));
      }

      float weights[lane_headers];
      const float factor =
          softmax.raise(reduce_lanes(fmaxf(headers[0].softmax.base, headers[lane_headers - 1].softmax.base), Max{}));
      TEGULA_UNROLL
      for (int i = 0; i < lane_headers; ++i) {
        if (i * warp_size + lane_index() >= count) headers[i].softmax.base = -infinity;
        weights[i] = softmax.add(headers[i].softmax) * (side != 0 ? headers[i].scales[1] : headers[i].scales[0]);
      }
      TEGULA_UNROLL
      for (float& sum : sums) sum *= factor;
      TEGULA_UNROLL
      for (int turn = 0; turn < depth; ++turn) {
        if (turn << log2 >= count) break;
        add_run(sums, runs[turn], of_part(weights, turn));
      }
    }

    softmax.sum = reduce_lanes(softmax.sum, Sum{});
    TEGULA_NO_UNROLL
    for (int distance = way_lanes; distance < warp_size; distance *= 2) {
      TEGULA_UNROLL
      for (float& sum : sums) sum += shuffle_xor(sum, distance);
    }
    if (way == 0 && in_half < half) write(task, column, sums, softmax);
    if (task.slice == 0) write_statistics(task.row, softmax, reduce_lanes(top, Max{}));
  }

  TEGULA_DEVICE static void add_run(float (&sums)[run], const Run& values, float weight) {
    TEGULA_UNROLL
    for (int pair = 0; pair < run / 2; ++pair) {
      const FloatPair found = unpack<f16>(values[pair]);
      sums[2 * pair] += weight * found.first;
      sums[2 * pair + 1] += weight * found.second;
    }
  }

  TEGULA_DEVICE void write(const Task& task, int column, const float (&sums)[run], const Softmax& softmax) const {
    const float normalizer = problem.normalizer(softmax, problem.sinks ? place_of(task.row).head : 0);
    Run result;
    TEGULA_UNROLL
    for (int i = 0; i < run / 2; ++i) result[i] = pack<T>(sums[2 * i] * normalizer, sums[2 * i + 1] * normalizer);
    tile::store_global(reinterpret_cast<Run*>(task.out + column), result);
  }

  TEGULA_DEVICE void write_statistics(int row, const Softmax& softmax, float top) const {
    if (tile::lane_index() != 0) return;
    const auto [request, query, head] = place_of(row);
    problem.finish_row(problem.max_scores ? softmax.rebased(top) : softmax, request, query, head);
  }
};

/// Combines the rows of `partials`, whose width is a multiple of 16. The decode left about `parts` in all, and no
/// more than `most_parts` of a row. Under batch invariance, the order of a row's sums depends only on its own number of
/// parts.
template <class T>
void launch_combine(const Problem& problem, const Partials& partials, int64_t parts, int most_parts,
                    const Resources& resources) {
  using Kernel = Combine<T>;
  const int64_t room = resources.device.multiprocessors * Kernel::blocks_per_multiprocessor * Kernel::warps;
  const auto tasks = [&](int ways_log2) { return int64_t{partials.rows} * Kernel::slices(partials.width, ways_log2); };

  int ways_log2 = problem.batch_invariant ? 1 : 0;
  while (!problem.batch_invariant && ways_log2 < Kernel::max_ways_log2 && Kernel::depth << ways_log2 < most_parts &&
         tasks(ways_log2 + 1) <= room * tile::warp_size) {
    ++ways_log2;
  }

  // A warp for each task that is likely to exist. Multiprocessors that this leaves free can start the next kernel.
  const int64_t likely = Kernel::slices(partials.width, 0) *
                         std::max(std::min<int64_t>(partials.rows, parts), ceil_div(parts, Kernel::depth));
  const int64_t warps = std::max(std::min(likely, room), ceil_div(tasks(ways_log2), tile::warp_size));
  tile::launch(Kernel{problem, partials, Divider(problem.heads), Divider(partials.rows), ways_log2,
                      partials.rows > warps ? static_cast<int>(warps / Kernel::slices(partials.width, ways_log2)) : 0},
               {.blocks = ceil_div(warps, Kernel::warps), .stream = resources.stream, .overlap_previous = true});
}

}  // namespace tegula::mla
