// The scan in 16-bit types for every GPU: what it takes, how it fills the GPU, and its launches.
#include "ssd/inputs.h"
#include "ssd/portable_strand.h"
#include "ssd/schedule.h"

namespace tegula::ssd {
namespace portable {
namespace {

constexpr int resident_blocks = 2;

/// A form of the kernel, and its microseconds for a chunk, as fitted on an H100.
struct Form {
  int state_size;
  int channels;    ///< Of a strand. The state takes at most 128 registers of 32 lanes.
  double alone;    ///< For a block that has its multiprocessor to itself.
  double further;  ///< For each that shares it.
};

constexpr Form forms[] = {{64, 32, 1.2, 0.6}, {128, 32, 1.8, 0.9}, {128, 16, 1.15, 0.6}, {256, 16, 2.1, 0.8}};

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
        group_units(ceil_div(p.heads / p.groups * head_strands, warps)),
        whole_units(p.batch * p.groups * group_units) {
    split_last_wave(ceil_div(p.length, chunk), multiprocessors);
  }

  [[nodiscard]] int split_blocks() const { return split_units * windows.per_pass(); }
  [[nodiscard]] size_t handovers() const { return size_t{warps} * split_blocks(); }
  [[nodiscard]] size_t state_bytes() const {
    return handovers() * forms[form].channels * forms[form].state_size * sizeof(float);
  }
  [[nodiscard]] size_t bytes() const { return round_up(state_bytes() + handovers() * sizeof(Handover), 128); }

 private:
  static constexpr double second_launch = 7;  ///< Microseconds.
  static constexpr double state_only = 0.5;   ///< Chunks with output, as is the next.
  static constexpr double added_state = 0.8;

  /// Some may be idle, so that a block lies in no more heads than it has masks for.
  static int strands_for(int head_dim, int channels) {
    const int needed = ceil_div(head_dim, channels);
    return block_heads(channels) == 1 ? round_up(needed, warps) : std::max(needed, warps / 2);
  }

  [[nodiscard]] double chunk_time(int blocks, int multiprocessors) const {
    const int each = ceil_div(blocks, multiprocessors);
    const int waves = ceil_div(each, resident_blocks);
    return forms[form].alone * waves + forms[form].further * (each - waves);
  }

  // The first window has its output written in the first pass, so it is shorter than the others.
  void split_last_wave(int chunks, int multiprocessors) {
    const int units = whole_units % (resident_blocks * multiprocessors);
    time = chunk_time(units, multiprocessors) * chunks;
    for (int each = 1; units > 0 && each <= 2 * resident_blocks; ++each) {
      const int others = each * multiprocessors / units;
      const int length = static_cast<int>(chunks / (others + state_only)) + 1;
      const int first = std::max({1, static_cast<int>(state_only * length), chunks - others * length});
      if (others == 0 || first >= chunks) continue;
      const int count = 1 + ceil_div(chunks - first, length);
      const double split_time = second_launch + chunk_time(units * (count - 1), multiprocessors) *
                                                    ((1 + state_only) * length + added_state * (count - 1));
      if (split_time >= time) continue;
      time = split_time;
      split_units = units;
      windows = {count, first * chunk, length * chunk};
    }
    time += chunk_time(whole_units - units, multiprocessors) * chunks;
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

template <class T, int Size, int Channels>
struct Scan {
  using Own = Strand<T, Size, Channels>;

  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = resident_blocks;

  Problem p;
  Plan plan;
  Own::Tiles layout;
  float* states;  ///< [strand][window], as are the handovers.
  Handover* handovers;
  bool first_pass;

  TEGULA_DEVICE void operator()() const {
    // Neighbouring blocks get the same tokens of neighbouring units, so that they find B and C in L2.
    const int item = tile::block_index() - (first_pass ? 0 : plan.whole_units);  // Negative for a whole unit.
    const int unit = plan.whole_units + (item < 0 ? item : item % plan.split_units);
    const int window = item < 0 ? 0 : plan.windows.first_of_pass(first_pass) + item / plan.split_units;
    const int warp = tile::warp_index();
    const int row = unit / plan.group_units / p.groups;
    const int group = unit / plan.group_units % p.groups;
    const int in_group = unit % plan.group_units * warps + warp;
    const int head = smaller(in_group / plan.head_strands, p.heads / p.groups - 1);
    const int before = group * (p.heads / p.groups);
    const typename Own::Place place{row, group, before + (in_group - warp) / plan.head_strands, before + head,
                                    (in_group - head * plan.head_strands) * Channels};
    const int handed = (larger(0, unit - plan.whole_units) * warps + warp) * (plan.windows.count - 1);

    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    Own strand(p, layout, warp, place, states + int64_t{handed} * Own::OwnState::floats);
    const Handover handover =
        scan_window(strand, p, row, item < 0 ? Windows{} : plan.windows, window, first_pass, handovers + handed);
    if (!first_pass) return;
    strand.hand_on(window);
    if (tile::lane_index() == 0) tile::store_global(handovers + handed + window, handover);
  }
};

template <class T, int Index>
void launch_passes(const Problem& problem, const Plan& plan, const Resources& resources) {
  if constexpr (Index + 1 < std::ssize(forms)) {
    if (plan.form != Index) return launch_passes<T, Index + 1>(problem, plan, resources);
  }
  using Body = Scan<T, forms[Index].state_size, forms[Index].channels>;
  using Tiles = Body::Own::Tiles;

  // Another block on the multiprocessor hides more than another stage does.
  const auto fitting = [&](int stages) {
    return std::min(resident_blocks, resources.device.shared_bytes / Tiles{stages, bool{problem.z}}.bytes());
  };
  const Tiles layout{.stages = fitting(2) == fitting(1) ? 2 : 1, .gated = bool{problem.z}};
  Body scan{problem,
            plan,
            layout,
            reinterpret_cast<float*>(resources.workspace),
            reinterpret_cast<Handover*>(resources.workspace + plan.state_bytes()),
            true};
  tile::Launch shape{.blocks = plan.split_blocks(),
                     .shared_bytes = layout.bytes(),
                     .stream = resources.stream,
                     .overlap_previous = true};
  tile::launch(scan, shape);
  scan.first_pass = false;
  shape.blocks += plan.whole_units;
  tile::launch(scan, shape);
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
