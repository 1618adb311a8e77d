// The kernel that follows a split decode: it combines each row's parts in a fixed order, and writes padding rows.
#include <algorithm>

#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/plan.h"

namespace tegula::mla {
namespace {

/// A task is a slice of a row's columns, and one warp does it. The more parts a row has, the more `ways` the warp's
/// lanes are divided among them, and the more slices the row needs. Only the device knows how many that is, so each
/// lane looks at one possible task, and the warp then does those that exist.
///
/// The limit is a lone warp's latency. So lanes work apart until the end, and as much as can comes before the wait.
/// Where rows are many, it is their instructions instead, and a task takes both `Sides`, the halves of the columns.
template <int Sides>
struct Combine {
  static constexpr int warps = 4;
  static constexpr int threads = warps * tile::warp_size;
  static constexpr int blocks_per_multiprocessor = Sides == 1 ? 6 : 4;
  static constexpr int run = 8;    ///< A lane's columns.
  static constexpr int depth = 4;  ///< Parts whose loads a lane has in flight.
  static constexpr int max_ways_log2 = 4;

  using Run = tile::Vector<uint32_t, run / 2>;

  Problem problem;
  Partials partials;
  Divider by_heads;
  Divider by_rows;
  int way_parts;  ///< The most that a way takes, until there are no more ways.
  int most_ways_log2;
  int skew;  ///< Between the rows of a warp's tasks, which keeps the slices of one row on different warps.

  /// The parts of one chain: its home, then slots at even steps.
  struct Parts {
    int count;
    int second;
    int step;
  };

  struct Task {
    int row;
    int slice;
    int ways_log2;
    Parts own;
    Parts prefix;
    f16* out;  ///< Or bfloat16, once it is written.
  };

  /// A lane's share of a task.
  struct Sums {
    Softmax softmax;
    float top = -infinity;
    float values[Sides * run] = {};

    TEGULA_DEVICE void raise(float base) {
      const float factor = softmax.raise(base);
      TEGULA_UNROLL
      for (float& value : values) value *= factor;
    }
  };

  TEGULA_HOST_DEVICE static int slices(int width, int ways_log2) {
    return 2 / Sides * static_cast<int>(ceil_div(static_cast<unsigned>(width / 2 << ways_log2), run * tile::warp_size));
  }

  TEGULA_DEVICE void operator()() const {
    using namespace tile;
    allow_next_grid();
    const int warp = block_index() * warps + warp_index();
    const auto [slice, turn] = by_rows.divide(lane_index() * block_count() * warps + warp);
    const int row = by_rows.divide(turn + slice * skew).remainder;
    const Place place = place_of(row);
    f16* out = problem.out.at<f16>(place.request, place.query, place.head);
    const bool possible = slice < slices(partials.width, most_ways_log2);
    const Partials::Chain* links = partials.chains + (possible ? row : 0);
    const auto links_now = [&] {
      wait_for_previous_grid();
      forget_cached_loads();
      return load_global(links);
    };

    // The decode writes a chain long before its parts. So the first task is planned on what is there already, and
    // stands if the chains are still the same once the decode has finished.
    bool early = !problem.ragged();
    Partials::Chain chain = early ? load_global(links) : links_now();
    Task own = {};
    uint64_t open = 0;
    TEGULA_NO_UNROLL
    for (bool plans = true; plans || open != 0; open &= open - 1) {
      if (plans) {
        own = plan(chain, row, slice, place.query, early || !possible);
        open = ballot(slice < slices(partials.width, own.ways_log2) && (own.own.count == 0 || chain.step != 0));
      }
      const int lane = lowest_bit(open) % warp_size;
      const auto from = [&](int value) { return shuffle(value, lane); };
      const auto parts_from = [&](const Parts& parts) {
        return Parts{from(open != 0 ? parts.count : 0), from(parts.second), from(parts.step)};
      };
      const Task task{from(row),
                      from(slice),
                      from(own.ways_log2),
                      parts_from(own.own),
                      parts_from(own.prefix),
                      shuffle_pointer(out, lane)};
      const Partials::Chain guess = chain;
      if (early) chain = links_now();
      const Sums sums = gather(task);
      plans = early && ballot(possible && !same_alone(guess, chain)) != 0;
      early = false;
      if (!plans && open != 0) finish(task, sums);
    }
  }

  /// Whether two chains are the same, and without a prefix.
  TEGULA_DEVICE static bool same_alone(const Partials::Chain& a, const Partials::Chain& b) {
    return a.second == b.second && a.step == b.step && a.last == b.last && b.has_prefix == 0;
  }

  /// A lane's own task. A padding row has no parts.
  [[nodiscard]] TEGULA_DEVICE Task plan(const Partials::Chain& chain, int row, int slice, int query, bool alone) const {
    const QueryRange owned = problem.owned_queries();
    const Parts own = query < owned.begin || query >= owned.end ? Parts{} : parts_of(chain);
    Parts prefix = {};
    if (!alone && partials.homes > partials.rows && chain.has_prefix != 0)
      prefix = parts_of(tile::load_global(partials.chains + row + partials.rows));
    return {row, slice, ways_log2(larger(own.count, prefix.count)), own, prefix, nullptr};
  }

  [[nodiscard]] TEGULA_DEVICE Place place_of(int row) const {
    const auto [token, head] = by_heads.divide(partials.first_row + row);
    const auto [request, query] = problem.by_queries.divide(token);
    return {request, query, head};
  }

  [[nodiscard]] TEGULA_DEVICE int ways_log2(int parts) const {
    int log2 = 0;
    TEGULA_UNROLL
    for (int i = 0; i < max_ways_log2; ++i) log2 += parts > way_parts << i ? 1 : 0;
    return smaller(log2, most_ways_log2);
  }

  /// Starts that do not ascend can leave a chain unwritten, so one that leaves the slots counts as its home alone.
  [[nodiscard]] TEGULA_DEVICE Parts parts_of(const Partials::Chain& chain) const {
    const bool goes_on = chain.second >= partials.rows && chain.last >= chain.second && chain.last < partials.slots &&
                         chain.step > 0 && chain.step < partials.slots;
    const float span = static_cast<float>(chain.last) - static_cast<float>(chain.second);
    int later = static_cast<int>(fminf(quick_divide(span, static_cast<float>(chain.step)) + 0.5F, Partials::max_chain));
    if (int64_t{later} * chain.step > int64_t{chain.last} - chain.second) later = -1;
    return {goes_on ? later + 2 : 1, chain.second, chain.step};
  }

  /// Which of the ways this lane is on.
  TEGULA_DEVICE static int way_of(const Task& task) {
    return static_cast<int>((static_cast<unsigned>(tile::lane_index()) << task.ways_log2) / tile::warp_size);
  }

  /// The first.
  TEGULA_DEVICE static int side_of(const Task& task) { return Sides == 1 ? task.slice & 1 : 0; }

  /// Where this lane's run begins in its half of the columns. It may lie past the end.
  TEGULA_DEVICE static int start_of(const Task& task) {
    const int way_lanes = tile::warp_size >> task.ways_log2;
    return ((task.slice >> (2 - Sides)) * way_lanes + (tile::lane_index() & (way_lanes - 1))) * run;
  }

  [[nodiscard]] TEGULA_DEVICE int column_of(const Task& task) const {
    const int half = partials.width / 2;
    return side_of(task) * half + smaller(start_of(task), half - run);
  }

  [[nodiscard]] TEGULA_DEVICE Sums gather(const Task& task) const {
    Sums sums;
    Parts parts = task.own;
    int home = task.row;
    TEGULA_NO_UNROLL
    for (int first = 0; first < parts.count;) {
      add_parts(sums, task, parts, home, first + way_of(task), column_of(task));
      first += depth << task.ways_log2;
      if (first < parts.count || home != task.row) continue;
      parts = task.prefix;
      home += partials.rows;
      first = 0;
    }
    return sums;
  }

  TEGULA_DEVICE void finish(const Task& task, Sums sums) const {
    using namespace tile;
    const int way_lanes = warp_size >> task.ways_log2;
    const float value_scale = problem.value_scale();
    const float sink = problem.sinks ? problem.sink(place_of(task.row).head) : -infinity;
    float base = sums.softmax.base;
    TEGULA_NO_UNROLL
    for (int distance = way_lanes; distance < warp_size; distance *= 2) base = fmaxf(base, shuffle_xor(base, distance));
    sums.raise(base);
    TEGULA_NO_UNROLL
    for (int distance = way_lanes; distance < warp_size; distance *= 2) {
      sums.softmax.sum += shuffle_xor(sums.softmax.sum, distance);
      sums.top = fmaxf(sums.top, shuffle_xor(sums.top, distance));
      TEGULA_UNROLL
      for (float& value : sums.values) value += shuffle_xor(value, distance);
    }
    const float normalizer = sums.softmax.normalizer(sink) * value_scale;
    TEGULA_UNROLL
    for (int side = 0; side < Sides; ++side) {
      if (way_of(task) == 0 && start_of(task) < partials.width / 2)
        write(task.out + column_of(task) + side * (partials.width >> 1), sums.values + side * run, normalizer);
    }
    if (task.slice == 0) write_statistics(task.row, sums.softmax, sums.top);
  }

  /// Adds this lane's next parts of a chain, from number `first` on.
  TEGULA_DEVICE void add_parts(Sums& sums, const Task& task, const Parts& parts, int home, int first,
                               int column) const {
    const int turns = (parts.count - first + (1 << task.ways_log2) - 1) >> task.ways_log2;
    const auto slot_of = [&](int turn) {
      return turn == 0 && first == 0 ? home : parts.second + (first + (turn << task.ways_log2) - 1) * parts.step;
    };
    const f16* later = partials.values(0) + column;
    Partials::Header headers[depth];
    Run runs[depth][Sides];
    TEGULA_UNROLL
    for (int turn = 0; turn < depth; ++turn) {
      if (turn >= turns) continue;
      const int slot = slot_of(turn);
      const f16* source =
          turn == 0 && slot < partials.rows ? task.out + column : later + int64_t{slot} * partials.width;
      headers[turn] = tile::load_global(partials.headers + slot);
      TEGULA_UNROLL
      for (int side = 0; side < Sides; ++side)
        runs[turn][side] = tile::load_global(reinterpret_cast<const Run*>(source + side * (partials.width >> 1)));
    }
    if (partials.tops != nullptr) {
      TEGULA_NO_UNROLL
      for (int turn = 0; turn < smaller(turns, depth); ++turn) sums.top = fmaxf(sums.top, partials.tops[slot_of(turn)]);
    }

    float base = sums.softmax.base;
    TEGULA_UNROLL
    for (const Partials::Header& header : headers) base = fmaxf(base, header.softmax.base);
    sums.raise(base);
    TEGULA_UNROLL
    for (int turn = 0; turn < depth; ++turn) {
      if (turn >= turns) continue;
      const Partials::Header& header = headers[turn];
      const float weight = sums.softmax.add(header.softmax);
      TEGULA_UNROLL
      for (int side = 0; side < Sides; ++side) {
        const float scale = side_of(task) + side != 0 ? header.scales[1] : header.scales[0];
        add_run(sums.values + side * run, runs[turn][side], weight * scale);
      }
    }
  }

  TEGULA_DEVICE static void add_run(float* sums, const Run& values, float weight) {
    TEGULA_UNROLL
    for (int pair = 0; pair < run / 2; ++pair) {
      const FloatPair found = unpack<f16>(values[pair]);
      sums[2 * pair] += weight * found.first;
      sums[2 * pair + 1] += weight * found.second;
    }
  }

  TEGULA_DEVICE void write(f16* target, const float* sums, float normalizer) const {
    Run result;
    TEGULA_UNROLL
    for (int i = 0; i < run / 2; ++i) {
      const FloatPair pair{sums[2 * i] * normalizer, sums[2 * i + 1] * normalizer};
      result[i] =
          problem.out.dtype == DType::bf16 ? pack<bf16>(pair.first, pair.second) : pack<f16>(pair.first, pair.second);
    }
    tile::store_global(reinterpret_cast<Run*>(target), result);
  }

  TEGULA_DEVICE void write_statistics(int row, const Softmax& softmax, float top) const {
    if (tile::lane_index() != 0) return;
    const auto [request, query, head] = place_of(row);
    problem.finish_row(problem.max_scores ? softmax.rebased(top) : softmax, request, query, head);
  }
};

/// Launches a warp for each likely task, up to so many blocks on a multiprocessor. Where those are `crowded`, only half
/// of them start early, and fewer, longer tasks are quicker.
template <int Sides>
void launch_sides(const Split& split, const Plan& plan, const Resources& resources, int layers, bool crowded = false) {
  using Kernel = Combine<Sides>;
  const Problem& problem = split.problem;
  const int64_t rows = split.partials.rows;
  const int64_t layer = int64_t{resources.device.multiprocessors} * Kernel::warps;
  const auto slices = [&](int ways_log2) { return Kernel::slices(split.partials.width, ways_log2); };

  const int most_parts = std::min(plan.gangs, ceil_div(plan.max_length, tile_keys) + 1);
  const int64_t extra = plan.shares_prefixes || problem.batch_invariant ? 4 * rows : 0;
  const int64_t parts = std::min(most_parts * rows, int64_t{plan.blocks} * plan.team.block_rows + extra);
  const bool long_tasks = Sides == 2 || (crowded && parts >= 3 * layer && !problem.batch_invariant);
  const int way_parts = (long_tasks ? 2 : 1) * Kernel::depth;
  int ways_log2 = problem.batch_invariant ? 2 : 0;
  while (!problem.batch_invariant && ways_log2 < Kernel::max_ways_log2 && way_parts << ways_log2 < most_parts &&
         rows * slices(ways_log2 + 1) <= layers * layer * tile::warp_size) {
    ++ways_log2;
  }

  const int64_t likely = slices(0) * std::max(std::min(rows, parts), ceil_div(3 * parts, 2 * Kernel::depth));
  const int64_t warps = std::max(std::min(likely, layers * layer), ceil_div(rows * slices(ways_log2), tile::warp_size));
  const int skew = rows > warps ? static_cast<int>(warps / slices(ways_log2)) : 0;
  tile::launch(Kernel{problem, split.partials, Divider(problem.heads), Divider(rows), way_parts, ways_log2, skew},
               {.blocks = ceil_div(warps, Kernel::warps), .stream = resources.stream, .overlap_previous = true});
}

}  // namespace

/// The partials' width is a multiple of 16. Under batch invariance, the order of a row's sums depends only on its own
/// number of parts.
void launch_combine(const Split& split, const Plan& plan, const Resources& resources, int free_registers) {
  const int64_t rows = split.partials.rows;
  const int64_t layer = int64_t{resources.device.multiprocessors} * Combine<1>::warps;

  // Blocks that wait beside the decode's let the next call start early, which outweighs a few tasks in a row.
  if (rows < layer || split.problem.batch_invariant) {
    const bool beside = free_registers > 0 && rows < layer;
    const bool crowded = beside && free_registers < 2 * (512 / Combine<1>::blocks_per_multiprocessor / 8 * 8);
    launch_sides<1>(split, plan, resources, beside ? 2 : Combine<1>::blocks_per_multiprocessor, crowded);
  } else {
    const bool beside = free_registers >= 512 / Combine<2>::blocks_per_multiprocessor && rows <= 4 * layer;
    launch_sides<2>(split, plan, resources, beside ? 1 : Combine<2>::blocks_per_multiprocessor);
  }
}

}  // namespace tegula::mla
