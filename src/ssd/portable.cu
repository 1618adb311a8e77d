// The scan in 16-bit types for every GPU: what it takes, how it fills the GPU, and its launches.
#include "tegula/math/divider.h"

#include "ssd/inputs.h"
#include "ssd/portable_strand.h"
#include "ssd/schedule.h"

namespace tegula::ssd {
namespace portable {
namespace {

/// A form of the kernel, and its microseconds as fitted on an H100. A multiprocessor holds one block.
struct Form {
  int state_size;
  int channels;        ///< Of a strand. The state takes at most 128 registers of 32 lanes.
  double with_output;  ///< For a chunk, as is the next.
  double state_only;
  double added_state;  ///< For each window before a block's own.
};

constexpr Form forms[] = {
    {64, 32, 0.95, 0.36, 0.4}, {128, 32, 1.13, 0.45, 0.8}, {128, 16, 0.83, 0.32, 0.4}, {256, 16, 1.26, 0.5, 0.8}};

/// A unit is the four strands of one block. They are neighbours in a group, whose last unit may have fewer. Units that
/// fill whole waves of blocks run from end to end, and the rest may be split into windows.
struct Plan {
  int form;
  int head_strands;
  int group_units;
  int whole_units;
  int split_units = 0;
  Windows windows;
  double time;

  Plan(const Problem& p, int multiprocessors, int form_index)
      : form(form_index),
        head_strands(strands_for(p.head_dim, forms[form].channels)),
        group_units(ceil_div(p.heads / p.groups * head_strands, strands)),
        whole_units(p.batch * p.groups * group_units) {
    split_last_wave(ceil_div(p.length, chunk), multiprocessors);
  }

  [[nodiscard]] int split_items() const { return split_units * windows.per_pass(); }
  [[nodiscard]] size_t handovers() const { return size_t{strands} * split_items(); }
  [[nodiscard]] size_t state_bytes() const {
    return handovers() * forms[form].channels * forms[form].state_size * sizeof(float);
  }
  [[nodiscard]] size_t bytes() const { return round_up(state_bytes() + handovers() * sizeof(Handover), 128); }

 private:
  static constexpr double start = 3;  ///< Microseconds for a block to begin and end, and for a launch.
  static constexpr double launch = 3;

  /// Some may be idle, so that a block lies in no more heads than it has masks for.
  static int strands_for(int head_dim, int channels) {
    const int needed = ceil_div(head_dim, channels);
    return block_heads(channels) == 1 ? round_up(needed, strands) : std::max(needed, strands / 2);
  }

  // The first window has its output written in the first pass, so it is shorter than the others.
  void split_last_wave(int chunks, int multiprocessors) {
    const Form& cost = forms[form];
    const double ratio = cost.state_only / cost.with_output;
    const int units = whole_units % multiprocessors;
    const double whole_time = start + cost.with_output * chunks;
    time = units > 0 ? whole_time : 0;
    for (int waves = 1; units > 0 && waves <= 3; ++waves) {
      const int others = waves * multiprocessors / units;
      const int length = static_cast<int>(chunks / (others + ratio)) + 1;
      const int first = std::max({1, static_cast<int>(ratio * length), chunks - others * length});
      if (first >= chunks) continue;
      const int count = 1 + ceil_div(chunks - first, length);
      const double block_time = std::max(cost.state_only * length, cost.with_output * first) +
                                cost.with_output * length + cost.added_state * (count - 1);
      const double split_time = launch + ceil_div(units * (count - 1), multiprocessors) * (2 * start + block_time);
      if (split_time >= time) continue;
      time = split_time;
      split_units = units;
      windows = {count, first * chunk, length * chunk};
    }
    const int whole_waves = whole_units / multiprocessors;
    time += whole_time * whole_waves;
    whole_units -= split_units;
  }
};

Plan fastest_plan(const Problem& problem, const DeviceInfo& device) {
  const int size = padded_state(problem.state);
  int form = 0;
  while (forms[form].state_size != size) ++form;
  Plan best(problem, device.multiprocessors, form);
  for (++form; form < std::ssize(forms) && forms[form].state_size == size; ++form) {
    const Plan plan(problem, device.multiprocessors, form);
    if (plan.time < best.time) best = plan;
  }
  return best;
}

/// A strand's part of what a block does: a unit, or a window of one.
struct Item {
  Place place;
  Windows windows;
  int window;
  int handed;  ///< The number of the state that the strand's first window hands on.
};

template <class T, int Size, int Channels>
struct Scan {
  using Own = Holder<T, Size, Channels>;

  static constexpr int threads = block_threads;

  Problem p;
  Plan plan;
  Own::Tiles layout;
  float* states;  ///< [strand][window], as are the handovers.
  Handover* handovers;
  Divider by_split_units;
  Divider by_group_units;
  Divider by_groups;
  Divider by_head_strands;
  bool first_pass = true;

  [[nodiscard]] TEGULA_HOST_DEVICE int whole_items() const { return first_pass ? 0 : plan.whole_units; }
  [[nodiscard]] int items() const { return whole_items() + plan.split_items(); }

  TEGULA_DEVICE void operator()() const {
    const int warp = tile::warp_index();
    const Item own = item(tile::block_index(), warp % strands);
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    warp < strands ? hold(own) : feed(own);
  }

  /// Neighbouring blocks get the same tokens of neighbouring units, so that they find B and C in L2.
  [[nodiscard]] TEGULA_DEVICE Item item(int index, int strand) const {
    const bool whole = index < whole_items();
    const auto [later, split_unit] = by_split_units.divide(whole ? 0 : index - whole_items());
    const auto [row_group, group_unit] = by_group_units.divide(whole ? index : plan.whole_units + split_unit);
    const auto [row, group] = by_groups.divide(row_group);
    const int group_heads = by_groups.quotient(p.heads);
    const int head = smaller(by_head_strands.quotient(group_unit * strands + strand), group_heads - 1);
    const int first_channel = (group_unit * strands + strand - head * plan.head_strands) * Channels;
    return {.place = {.strand = strand,
                      .row = row,
                      .group = group,
                      .first_head = group * group_heads + by_head_strands.quotient(group_unit * strands),
                      .head = group * group_heads + head,
                      .first_channel = first_channel,
                      .channels = smaller(p.head_dim - first_channel, Channels)},
            .windows = whole ? Windows{} : plan.windows,
            .window = whole ? 0 : plan.windows.first_of_pass(first_pass) + later,
            .handed = (split_unit * strands + strand) * (plan.windows.count - 1)};
  }

  TEGULA_DEVICE void hold(const Item& own) const {
    Own holder(p, layout, own.place, states + int64_t{own.handed} * Own::OwnState::floats);
    const Handover handover =
        scan_window(holder, p, own.place.row, own.windows, own.window, first_pass, handovers + own.handed);
    if (!first_pass) return;
    holder.hand_on(own.window);
    if (tile::lane_index() == 0) tile::store_global(handovers + own.handed + own.window, handover);
  }

  TEGULA_DEVICE void feed(const Item& own) const {
    const Feeder<T, Size, Channels> feeder{p, layout, own.place};
    scan_window(feeder, p, own.place.row, own.windows, own.window, first_pass, handovers + own.handed);
  }
};

template <class T, int Index>
void launch_passes(const Problem& problem, const Plan& plan, const Resources& resources) {
  if constexpr (Index + 1 < std::ssize(forms)) {
    if (plan.form != Index) return launch_passes<T, Index + 1>(problem, plan, resources);
  }
  using Body = Scan<T, forms[Index].state_size, forms[Index].channels>;
  using Tiles = Body::Own::Tiles;

  Tiles layout{.stages = most_stages};
  while (layout.stages > 1 && layout.bytes() > resources.device.shared_bytes) layout.stages /= 2;
  Body scan{problem,
            plan,
            layout,
            reinterpret_cast<float*>(resources.workspace),
            reinterpret_cast<Handover*>(resources.workspace + plan.state_bytes()),
            Divider(std::max(plan.split_units, 1)),
            Divider(plan.group_units),
            Divider(problem.groups),
            Divider(plan.head_strands)};
  for (const bool first_pass : {true, false}) {
    scan.first_pass = first_pass;
    tile::launch(
        scan,
        {.blocks = scan.items(), .shared_bytes = layout.bytes(), .stream = resources.stream, .overlap_previous = true});
  }
}

bool supports(const Problem& problem, const DeviceInfo& /*device*/) {
  return suits_tuned_kernels(problem) && int64_t{problem.batch} * problem.heads * problem.head_dim < (1 << 27);
}

size_t workspace(const Problem& problem, const DeviceInfo& device) {
  return fastest_plan(problem, device).bytes() + copied_input_bytes(problem);
}

void run(const Problem& given, const Resources& resources) {
  const Plan plan = fastest_plan(given, resources.device);
  const Problem problem = with_readable_inputs(given, resources.workspace + plan.bytes(), resources);
  with_half_type(problem.x.dtype, [&]<class T>() { launch_passes<T, 0>(problem, plan, resources); });
}

}  // namespace
}  // namespace portable

const Kernel<Problem> scan_portable{"portable", DeviceKind::gpu, portable::supports, portable::workspace,
                                    portable::run};

}  // namespace tegula::ssd
