// The Hopper scan: persistent blocks of four warpgroups, each with a role. docs/ssd-hopper.md describes the schedule.
#include "ssd/sm90_link.h"
#include "ssd/sm90_masker.h"
#include "ssd/sm90_mover.h"
#include "ssd/sm90_planner.h"
#include "ssd/sm90_scanner.h"
#include "ssd/sm90_weigher.h"

#ifndef SR
#define SR 184
#endif
#ifndef MR
#define MR 88
#endif
namespace tegula::ssd {
namespace sm90 {
namespace {

template <class Block>
struct Scan {
  static constexpr int threads = (2 + max_width) * warpgroup_size;

  // They add up to the 512 registers that one thread of each warpgroup can have.
  static constexpr int scanner_registers = !Block::has_output ? 184 : Block::state > 128 ? 208 : Block::state > 64 ? SR : 160;
  static constexpr int masker_registers = !Block::has_output ? 40 : Block::state > 128 ? 64 : Block::state > 64 ? MR : 96;
  static constexpr int feeder_registers = 512 - max_width * scanner_registers - masker_registers;

  Block block;

  TEGULA_DEVICE void operator()() const {
    const int warp = warp_index();
    if (warp == 0) block.init_barriers();
    if (warp == 1 && elect_lane()) prefetch_descriptors();
    sync_block();

    if (warp < warpgroup_warps) {
      shrink_registers<feeder_registers>();
      // After a summary pass the inputs are known to be ready, and only the scanners need the grid before this one.
      if (!Block::has_output || block.schedule.split_units == 0) wait_for_previous_grid();
      allow_next_grid();
      if (warp == 0) {
        Mover(block).run();
      } else if (warp == 3) {
        Planner(block).run();
      } else if (warp <= block.schedule.width) {
        Weigher(block, warp - 1).run();
      }
    } else if (warp < 2 * warpgroup_warps) {
      shrink_registers<masker_registers>();
      Masker(block).run();
    } else {
      grow_registers<scanner_registers>();
      wait_for_previous_grid();
      const int slab = warp / warpgroup_warps - 2;
      if (slab < block.schedule.width) run_scanner(block, slab);
    }
  }

  TEGULA_DEVICE void prefetch_descriptors() const {
    block.B.prefetch_descriptor();
    block.x.prefetch_descriptor();
    if constexpr (Block::has_output) {
      block.C.prefetch_descriptor();
      block.out.prefetch_descriptor();
    }
  }
};

template <class T>
GlobalTensor<T, 4> tensor_of(const Problem& problem, const View<4>& view, int count, int width) {
  return {view.at<T>(),
          {problem.batch, problem.length, count, width},
          {view.strides[0], view.strides[1], view.strides[2], view.strides[3]}};
}

template <class T>
GlobalTensor<T, 4> per_head(const Problem& problem, const View<4>& view) {
  return tensor_of<T>(problem, view, problem.heads, problem.head_dim);
}

template <class T>
GlobalTensor<T, 4> per_group(const Problem& problem, const View<4>& view) {
  return tensor_of<T>(problem, view, problem.groups, problem.state);
}

struct WorkspaceLayout {
  size_t state_bytes;
  size_t summary_bytes;

  WorkspaceLayout(const Problem& problem, const Schedule& schedule) {
    const size_t summaries = static_cast<size_t>(schedule.summary_items()) * schedule.width;
    const size_t copies = problem.initial.states ? summaries / schedule.segment_pieces : 0;
    state_bytes = (summaries + copies) * slab_channels * padded_state(problem.state) * sizeof(float);
    summary_bytes = round_up(summaries * sizeof(Summary), 16);
  }
};

template <class Block>
void launch_pass(Block block, int items, const Resources& resources) {
  const int shared_bytes = block.lay_out(resources.device.shared_bytes);
  launch(Scan<Block>{block}, {.blocks = std::min(items, resources.device.multiprocessors),
                              .shared_bytes = shared_bytes,
                              .stream = resources.stream,
                              .overlap_previous = true});
}

template <class T, int State>
void launch_passes(const Problem& problem, const Resources& resources) {
  constexpr int token_axis = 1;
  const Schedule schedule = make_schedule(problem, resources.device.multiprocessors);
  const Workspace workspace{
      reinterpret_cast<float*>(resources.workspace),
      reinterpret_cast<Summary*>(resources.workspace + WorkspaceLayout(problem, schedule).state_bytes)};
  Block<T, State, Pass::output> output{.x = {per_head<T>(problem, problem.x), token_axis},
                                       .out = {per_head<T>(problem, problem.out), token_axis},
                                       .B = {per_group<T>(problem, problem.B), token_axis},
                                       .C = {per_group<T>(problem, problem.C), token_axis},
                                       .problem = problem,
                                       .schedule = schedule,
                                       .workspace = workspace};
  if (problem.z) output.z = {per_head<T>(problem, problem.z), token_axis};

  if (schedule.split_units > 0) {
    launch_pass(Block<T, State, Pass::summary>{.x = output.x,
                                               .B = output.B,
                                               .problem = problem,
                                               .schedule = schedule,
                                               .workspace = workspace},
                schedule.summary_items(), resources);
    const Link link{problem, schedule, workspace, State};
    launch(link, {.blocks = int64_t{schedule.split_units} * schedule.width * link.slab_blocks(),
                  .stream = resources.stream,
                  .overlap_previous = true});
  }
  launch_pass(output, schedule.output_items(), resources);
}

// States move two elements at a time.
bool has_aligned_pairs(const Pool& pool) {
  const View<4>& states = pool.states;
  if (!states) return true;
  return states.strides[3] == 1 && (states.strides[0] | states.strides[1] | states.strides[2]) % 2 == 0 &&
         reinterpret_cast<uintptr_t>(states.data) % (size_t{2} * size_of(states.dtype)) == 0;
}

bool supports(const Problem& problem, const DeviceInfo& device) {
  return device.capability == 90 && problem.x.dtype != DType::f32 && problem.head_dim % 8 == 0 &&
         problem.state % 8 == 0 && problem.state <= 256 && can_schedule(problem) &&
         per_head<bf16>(problem, problem.out).suits_tma() && has_aligned_pairs(problem.initial) &&
         has_aligned_pairs(problem.final) && has_aligned_pairs(problem.saved) &&
         per_head<bf16>(problem, problem.x).suits_tma() && per_head<bf16>(problem, problem.z).suits_tma() | !problem.z &&
         per_group<bf16>(problem, problem.B).suits_tma() && per_group<bf16>(problem, problem.C).suits_tma();
}

size_t workspace_bytes(const Problem& problem, const DeviceInfo& device) {
  const WorkspaceLayout layout(problem, make_schedule(problem, device.multiprocessors));
  return layout.state_bytes + layout.summary_bytes;
}

void run(const Problem& problem, const Resources& resources) {
#ifdef ONLY
 return launch_passes<bf16, ONLY>(problem, resources);
#else
  with_half_type(problem.x.dtype, [&]<class T>() {
    const int state = padded_state(problem.state);
    if (state == 64) launch_passes<T, 64>(problem, resources);
    if (state == 128) launch_passes<T, 128>(problem, resources);
    if (state == 256) launch_passes<T, 256>(problem, resources);
  });
#endif
}

}  // namespace
}  // namespace sm90

const Kernel<Problem> scan_sm90{"sm90", DeviceKind::gpu, sm90::supports, sm90::workspace_bytes, sm90::run};

}  // namespace tegula::ssd
