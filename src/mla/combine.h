// The kernel that follows a split decode: it combines each row's parts in a fixed order, and writes padding rows.
#pragma once

#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/partials.h"

namespace tegula::mla {

/// A task is 256 columns of a row. A team of `ways` warps takes it, and each of them every `ways`-th part. A team has
/// one task, unless it is a lone warp. That has up to 32, and leaves those with many parts to its whole block.
template <class T, int Width>
struct Combine {
  static constexpr int warps_log2 = 4;
  static constexpr int warps = 1 << warps_log2;
  static constexpr int threads = warps * tile::warp_size;
  static constexpr int blocks_per_multiprocessor = 2;
  static constexpr int run = 8;  ///< A lane's columns.
  static constexpr int task_columns = run * tile::warp_size;
  static constexpr int row_tasks = Width / task_columns;
  static constexpr int depth = 4;  ///< Parts whose loads a warp has in flight.
  static constexpr int shared_bytes = warps * (task_columns * sizeof(float) + sizeof(Softmax) + sizeof(uint32_t));

  using Run = tile::Vector<uint32_t, run / 2>;

  Problem problem;
  Partials partials;
  Divider by_heads;
  Divider by_queries;
  int ways_log2;

  struct Task {
    T* out;
    int row;
    int column;
    int request;
    int query;
    int head;
  };

  struct Sums {
    Softmax softmax;
    float values[run] = {};
  };

  TEGULA_DEVICE void operator()() const {
    using namespace tile;
    allow_next_grid();
    const int warp = warp_index();
    const int number = ways_log2 > 0 ? (block_index() * warps + warp) >> ways_log2 : task_number(warp, 0);
    const Task task = task_of(smaller(number, tasks() - 1));
    if (task.out == nullptr) return;  // Never; it keeps the addressing ahead of the wait.
    wait_for_previous_grid();
    if (ways_log2 > 0) return work_together(task, number < tasks(), warp, ways_log2);

    const uint32_t left_over = work_alone(task, warp);
    if (lane_index() == 0) shared_turns().store(warp, left_over);
    sync_block();
    if (ballot(shared_turns().load(lane_index() % warps) != 0) == 0) return;
    TEGULA_NO_UNROLL
    for (int team = 0; team < warps; ++team) {
      for_each_bit(shared_turns().load(team), [&](int turn) {
        work_together(task_of(task_number(team, turn)), true, warp, warps_log2);
        sync_block();
      });
    }
  }

  TEGULA_DEVICE int tasks() const { return partials.rows * row_tasks; }

  /// For lone warps. Neighbouring tasks tend to be equally heavy, so they go to different blocks.
  TEGULA_DEVICE static int task_number(int team, int turn) {
    return (turn * warps + team) * tile::block_count() + tile::block_index();
  }

  template <class Visit>
  TEGULA_DEVICE static void for_each_bit(uint32_t bits, Visit visit) {
    TEGULA_NO_UNROLL
    for (int bit = 0; bits != 0; ++bit, bits >>= 1) {
      if ((bits & 1) != 0) visit(bit);
    }
  }

  /// Returns the turns whose tasks have too many parts for one warp.
  TEGULA_DEVICE uint32_t work_alone(Task task, int warp) const {
    using namespace tile;
    const int own = task_number(warp, lane_index());  // Each lane looks whether one turn has anything to do.
    const bool open = own < tasks() && (problem.ragged() || partials.chains[own / row_tasks].step != 0);
    uint32_t left_over = 0;
    for_each_bit(static_cast<uint32_t>(ballot(open)), [&](int turn) {
      if (turn > 0) task = task_of(task_number(warp, turn));
      const Partials::Chain chain = chain_of(task);
      if (chain.step == 0) return;
      if (int64_t{chain.last} - chain.second >= int64_t{chain.step} * (3 * depth)) {
        left_over |= 1U << turn;
      } else {
        write(task, gather(task, chain, 0, 0));
      }
    });
    return left_over;
  }

  /// All warps of the block call this.
  TEGULA_DEVICE void work_together(const Task& task, bool exists, int warp, int team_log2) const {
    const Partials::Chain chain = chain_of(task);
    const bool open = exists && chain.step != 0;
    if (open) share(gather(task, chain, warp & ((1 << team_log2) - 1), team_log2), warp);
    tile::sync_block();
    if (open) write_together(task, warp, 1 << team_log2);
  }

  TEGULA_DEVICE Task task_of(unsigned number) const {
    const auto row = static_cast<int>(number / row_tasks);
    const auto column = static_cast<int>(number % row_tasks * task_columns);
    const auto [token, head] = by_heads.divide(partials.first_row + row);
    const auto [request, query] = by_queries.divide(token);
    return {problem.out.at<T>(request, query, head) + column, row, column, request, query, head};
  }

  /// A padding row has a chain without parts, whose `second` is -1.
  TEGULA_DEVICE Partials::Chain chain_of(const Task& task) const {
    const Partials::Chain chain = tile::load_global(partials.chains + task.row);
    if (!problem.ragged()) return chain;
    const QueryRange owned = problem.owned_queries();
    return task.query >= owned.begin && task.query < owned.end ? chain : Partials::Chain{-1, 1, 0, 0};
  }

  TEGULA_DEVICE const Run* values_of(const Task& task, int slot) const {
    const f16* lane_start = partials.later_values + task.column + tile::lane_index() * run;
    return reinterpret_cast<const Run*>(lane_start + int64_t{slot - partials.rows} * Width);
  }

  TEGULA_DEVICE Sums gather(const Task& task, const Partials::Chain& chain, int way, int team_log2) const {
    Sums sums;
    if (chain.second < 0) return sums;
    const int second_home = task.row + partials.rows;
    const bool has_prefix = chain.has_prefix != 0 && second_home < partials.homes;
    const Partials::Chain prefix = tile::load_global(partials.chains + (has_prefix ? second_home : task.row));
    add_chain(sums, task, chain, task.row, reinterpret_cast<const Run*>(task.out) + tile::lane_index(), way, team_log2);
    if (has_prefix) add_chain(sums, task, prefix, second_home, values_of(task, second_home), way, team_log2);
    return sums;
  }

  /// A round has no branches, so that its loads are in flight together. Parts past the end repeat its first,
  /// unweighted.
  TEGULA_DEVICE void add_chain(Sums& sums, const Task& task, const Partials::Chain& chain, int home,
                               const Run* home_values, int way, int team_log2) const {
    using namespace tile;
    // Starts that do not ascend can leave a chain unwritten, so it is kept in bounds.
    const int step = within(chain.step, 1, Partials::max_step);
    const int first = within(chain.second, partials.rows, partials.slots) - step;  // Stands for the home.
    const int last = chain.last < chain.second ? first : smaller(chain.last, partials.slots - 1);
    const int hop = step << team_log2;
    const bool second_half = 2 * (task.column + lane_index() * run) >= Width;
    TEGULA_NO_UNROLL
    for (int slot = first + way * step; slot <= last; slot += depth * hop) {
      const Partials::Header* first_header = partials.headers + (slot == first ? home : slot);
      const Run* first_values = slot == first ? home_values : values_of(task, slot);
      Partials::Header headers[depth];
      Run runs[depth];
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) {
        const bool later = i > 0 && slot + i * hop <= last;
        runs[i] = load_global(later ? values_of(task, slot + i * hop) : first_values);
        headers[i] = load_global(later ? partials.headers + (slot + i * hop) : first_header);
      }
      float top = headers[0].softmax.base;
      TEGULA_UNROLL
      for (int i = 1; i < depth; ++i) {
        if (slot + i * hop > last) headers[i].softmax.base = -infinity;
        top = fmaxf(top, headers[i].softmax.base);
      }
      const float factor = sums.softmax.raise(top);
      TEGULA_UNROLL
      for (int i = 0; i < run; ++i) sums.values[i] *= factor;
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) {
        const float weight =
            sums.softmax.add(headers[i].softmax) * (second_half ? headers[i].scales[1] : headers[i].scales[0]);
        TEGULA_UNROLL
        for (int pair = 0; pair < run / 2; ++pair) {
          const FloatPair values = unpack<f16>(runs[i][pair]);
          sums.values[2 * pair] += weight * values.first;
          sums.values[2 * pair + 1] += weight * values.second;
        }
      }
    }
  }

  TEGULA_DEVICE void write(const Task& task, const Sums& sums) const {
    const float normalizer = sums.softmax.normalizer(problem.sink(task.head));
    Run result;
    TEGULA_UNROLL
    for (int i = 0; i < run / 2; ++i)
      result[i] = pack<T>(sums.values[2 * i] * normalizer, sums.values[2 * i + 1] * normalizer);
    tile::store_global(reinterpret_cast<Run*>(task.out) + tile::lane_index(), result);
    if (task.column + tile::lane_index() == 0) problem.finish_row(sums.softmax, task.request, task.query, task.head);
  }

  /// [warp, column] sums; each warp's softmax; and the turns that it left over.
  TEGULA_DEVICE static tile::SharedArray<float> shared_values() { return {tile::shared_memory()}; }
  TEGULA_DEVICE static tile::SharedArray<Softmax> shared_softmaxes() {
    return {shared_values().at(warps * task_columns)};
  }

  TEGULA_DEVICE static tile::SharedArray<uint32_t> shared_turns() { return {shared_softmaxes().at(warps)}; }

  TEGULA_DEVICE static void share(const Sums& sums, int warp) {
    using namespace tile;
    TEGULA_UNROLL
    for (int i = 0; i < run; i += 4) {
      store_shared(shared_values().at(warp * task_columns + lane_index() * run + i),
                   Vector<float, 4>{{sums.values[i], sums.values[i + 1], sums.values[i + 2], sums.values[i + 3]}});
    }
    if (lane_index() == 0) shared_softmaxes().store(warp, sums.softmax);
  }

  /// A team's threads take two columns at a time, and sum them over the team's warps.
  TEGULA_DEVICE void write_together(const Task& task, int warp, int ways) const {
    using namespace tile;
    const int leader = warp & -ways;
    const int first = 2 * ((warp - leader) * warp_size + lane_index());
    if (first >= task_columns) return;
    const Softmax part =
        lane_index() % warps < ways ? shared_softmaxes().load(leader + lane_index() % warps) : Softmax{};
    Softmax softmax{reduce_lanes<warps - 1>(part.base, Max{}), 0};
    const float factor = softmax.add(part);
    softmax.sum = reduce_lanes<warps - 1>(softmax.sum, Sum{});
    const float normalizer = softmax.normalizer(problem.sink(task.head));

    TEGULA_NO_UNROLL
    for (int column = first; column < task_columns; column += 2 * ways * warp_size) {
      FloatPair sums{};
      for (int way = 0; way < ways; ++way) {
        const auto values = load_shared<Vector<float, 2>>(shared_values().at((leader + way) * task_columns + column));
        const float weight = shuffle(factor, way);
        sums = {sums.first + weight * values[0], sums.second + weight * values[1]};
      }
      store_global(reinterpret_cast<uint32_t*>(task.out + column),
                   pack<T>(sums.first * normalizer, sums.second * normalizer));
    }
    if (task.column + first == 0) problem.finish_row(softmax, task.request, task.query, task.head);
  }
};

}  // namespace tegula::mla
