// The scan in 16-bit types for every GPU: what it takes, how it fills the GPU, and its launches.
#include "ssd/inputs.h"
#include "ssd/portable_strand.h"
#include "ssd/schedule.h"

namespace tegula::ssd {
namespace portable {
namespace {

constexpr int resident_blocks(int state_size) { return state_size == 64 ? 3 : 2; }

/// A unit is the four strands of one block. They are neighbours in a group, whose last unit may have fewer. Units that
/// fill whole waves of blocks run from end to end, and the rest may be split into windows.
struct Plan {
  int state_size;
  int head_strands;
  int group_units;
  int whole_units;
  int split_units = 0;
  Windows windows;

  Plan(const Problem& p, const DeviceInfo& device)
      : state_size(padded_state(p.state)),
        head_strands(ceil_div(p.head_dim, strand_channels(state_size))),
        group_units(ceil_div(p.heads / p.groups * head_strands, warps)),
        whole_units(p.batch * p.groups * group_units) {
    split_last_wave(ceil_div(p.length, chunk), device.multiprocessors);
  }

  [[nodiscard]] int split_blocks() const { return split_units * windows.per_pass(); }
  [[nodiscard]] size_t handovers() const { return size_t{warps} * split_blocks(); }
  [[nodiscard]] size_t state_bytes() const {
    return handovers() * strand_channels(state_size) * state_size * sizeof(float);
  }
  [[nodiscard]] size_t bytes() const { return round_up(state_bytes() + handovers() * sizeof(Handover), 128); }

 private:
  // Times are in chunks of a block that has its multiprocessor to itself, and were fitted on an H100.
  static constexpr double further_block = 0.55;  ///< For each that shares the multiprocessor.
  static constexpr double state_only = 0.5;
  static constexpr double second_launch = 5;
  static constexpr double added_state = 0.8;

  [[nodiscard]] double pass_time(int blocks, int multiprocessors) const {
    const int each = ceil_div(blocks, multiprocessors);
    const int waves = ceil_div(each, resident_blocks(state_size));
    return waves + further_block * (each - waves);
  }

  // The first window has its output written in the first pass, so it is shorter than the others.
  void split_last_wave(int chunks, int multiprocessors) {
    const int units = whole_units % (resident_blocks(state_size) * multiprocessors);
    double best_time = pass_time(units, multiprocessors) * chunks;
    for (int each = 1; units > 0 && each <= 2 * resident_blocks(state_size); ++each) {
      const int others = each * multiprocessors / units;
      const int length = static_cast<int>(chunks / (others + state_only)) + 1;
      const int first = std::max({1, static_cast<int>(state_only * length), chunks - others * length});
      if (others == 0 || first >= chunks) continue;
      const int count = 1 + ceil_div(chunks - first, length);
      const double time = second_launch + pass_time(units * (count - 1), multiprocessors) *
                                              ((1 + state_only) * length + added_state * count);
      if (time >= best_time) continue;
      best_time = time;
      split_units = units;
      windows = {count, first * chunk, length * chunk};
    }
    whole_units -= split_units;
  }
};

template <class T, int Size>
struct Scan {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = resident_blocks(Size);

  Problem p;
  Plan plan;
  Layout<T, Size> layout;
  float* states;  ///< [strand][window], as are the handovers.
  Handover* handovers;
  bool first_pass;

  TEGULA_DEVICE void operator()() const {
    using Own = Strand<T, Size>;
    // Neighbouring blocks get the same tokens of neighbouring units, so that they find B and C in L2.
    const int item = tile::block_index() - (first_pass ? 0 : plan.whole_units);  // Negative for a whole unit.
    const int unit = plan.whole_units + (item < 0 ? item : item % plan.split_units);
    const int window = item < 0 ? 0 : plan.windows.first_of_pass(first_pass) + item / plan.split_units;
    const int warp = tile::warp_index();
    const int row = unit / plan.group_units / p.groups;
    const int group = unit / plan.group_units % p.groups;
    const int in_group = unit % plan.group_units * warps + warp;
    const int head = smaller(in_group / plan.head_strands, p.heads / p.groups - 1);
    const typename Own::Place place{row, group, group * (p.heads / p.groups) + head,
                                    (in_group - head * plan.head_strands) * Own::channels};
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

template <class T, int Size>
void launch_passes(const Problem& problem, const Plan& plan, const Resources& resources) {
  // Another block on the multiprocessor hides more than another stage does.
  const auto fitting = [&](int stages) {
    return std::min(resident_blocks(Size),
                    resources.device.shared_bytes / Layout<T, Size>{stages, bool{problem.z}}.bytes());
  };
  const Layout<T, Size> layout{.stages = fitting(2) == fitting(1) ? 2 : 1, .gated = bool{problem.z}};
  Scan<T, Size> scan{problem,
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
  return Plan(problem, device).bytes() + copied_input_bytes(problem);
}

void run(const Problem& given, const Resources& resources) {
  const Plan plan(given, resources.device);
  const Problem problem = with_readable_inputs(given, resources.workspace + plan.bytes(), resources);
  with_half_type(problem.x.dtype, [&]<class T>() {
    if (plan.state_size == 64) launch_passes<T, 64>(problem, plan, resources);
    if (plan.state_size == 128) launch_passes<T, 128>(problem, plan, resources);
    if (plan.state_size == 256) launch_passes<T, 256>(problem, plan, resources);
  });
}

}  // namespace
}  // namespace portable

const Kernel<Problem> scan_portable{"portable", DeviceKind::gpu, portable::supports, portable::workspace,
                                    portable::run};

}  // namespace tegula::ssd
