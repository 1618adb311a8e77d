// What the roles of a Hopper scan block share: its parameters, and three rings in its shared memory.
//
//   commands, one for each run:   planner -> planned -> every other role -> obeyed
//   weights, one for each chunk:  weighers -> weighed -> masker, scanners ... mover -> retired
//   stages, one for each chunk:   mover -> loaded -> masker -> masked -> scanners -> done -> mover
//
// The first two are longer than the third, so that index tensors and dt are read well ahead of their use.
#pragma once

#include "ssd/sm90/command.h"
#include "ssd/sm90/state.h"
#include "ssd/sm90/weights.h"

namespace tegula::ssd::sm90 {

enum class Pass : uint8_t {
  summary,  ///< Finds what each piece adds to the state, and its total decay.
  output,
};

/// B and C are moved in tiles of this shape too.
template <Half T>
using SlabView = TmaView<SharedTile<T, chunk_tokens, slab_channels>, 4>;

template <Half T, int State, Pass ThisPass>
struct Block {
  using Element = T;
  using StateTile = SharedTile<T, chunk_tokens, State>;         ///< B or C.
  using SlabTile = SharedTile<T, chunk_tokens, slab_channels>;  ///< x, which out replaces; or z.
  using MaskTile = SharedTile<T, chunk_tokens, chunk_tokens>;

  static constexpr int threads = (2 + max_width) * warpgroup_size;
  static constexpr int state = State;
  static constexpr bool has_output = ThisPass == Pass::output;
  static constexpr int commands = 8;
  static constexpr int weight_sets = has_output && State > 128 ? 5 : 8;
  static constexpr int max_stages = has_output ? 4 : 6;

  // No ring has more places than that of the commands, so each kind of barrier gets that many.
  static constexpr int commands_offset = 7 * commands * Barrier::bytes;
  static constexpr int weights_offset = commands_offset + commands * Command::bytes;
  static constexpr int control_bytes = round_up(weights_offset + weight_sets * max_width * Weights::bytes, 1024);

  SlabView<T> x;
  SlabView<T> z;
  SlabView<T> out;
  SlabView<T> B;
  SlabView<T> C;
  Problem problem;
  Schedule schedule;
  Workspace workspace;

  // A stage is B, C, x for each slab, z for each slab, and the masks. The summary pass has only B and x.
  static constexpr int x_offset = (has_output ? 2 : 1) * StateTile::bytes;
  int z_offset;
  int mask_offset;
  int stage_bytes;
  int stages;

  /// Lays out as many stages as fit, and returns the shared memory that the block needs.
  int lay_out(int available_bytes) {
    z_offset = x_offset + schedule.width * SlabTile::bytes;
    mask_offset = z_offset + (has_output && problem.z ? schedule.width * SlabTile::bytes : 0);
    stage_bytes = mask_offset + (has_output ? schedule.masks() * MaskTile::bytes : 0);
    stages = std::min(int{max_stages}, (available_bytes - control_bytes) / stage_bytes);
    return control_bytes + stages * stage_bytes;
  }

  TEGULA_DEVICE static StageBarriers planned() { return barriers(0); }
  TEGULA_DEVICE static StageBarriers obeyed() { return barriers(1); }
  TEGULA_DEVICE static StageBarriers weighed() { return barriers(2); }
  TEGULA_DEVICE static StageBarriers retired() { return barriers(3); }
  TEGULA_DEVICE static StageBarriers loaded() { return barriers(4); }
  TEGULA_DEVICE static StageBarriers masked() { return barriers(5); }
  TEGULA_DEVICE static StageBarriers done() { return barriers(6); }

  /// Called by the scanners' warps, which have nothing else to do yet: each sets up one kind of barrier.
  TEGULA_DEVICE void init_barriers(int warp) const {
    // Warps arrive once each, but the mover reads every command twice.
    const int computing_warps = (1 + schedule.width) * warpgroup_warps;
    int kind = 0;
    const auto init = [&](StageBarriers barriers, int arrivals) {
      if (kind++ == warp) barriers.init(commands, arrivals);
    };
    if (!elect_lane()) return;
    init(planned(), 1);
    init(obeyed(), 2 + schedule.width + computing_warps);
    init(weighed(), schedule.width);
    init(retired(), 1);
    init(loaded(), 1);
    init(masked(), warpgroup_warps);
    init(done(), computing_warps);
    fence_shared_for_async();
  }

  /// Every warp calls this once, before its first use of a barrier.
  TEGULA_DEVICE static void await_barriers() { sync_roles(2, threads); }

  /// Comes before a role's first read of an input, as late as it can. After a summary pass the inputs are known to be
  /// ready, since that lets the next grid start only once it has waited itself.
  TEGULA_DEVICE void await_inputs() const {
    if (!has_output || schedule.split_units == 0) wait_for_previous_grid();
  }

  TEGULA_DEVICE static Command command(Cursor at) {
    return {shared_memory() + commands_offset + at.stage * Command::bytes};
  }
  TEGULA_DEVICE static Weights weights(Cursor at, int slab) {
    return {shared_memory() + weights_offset + (at.stage * max_width + slab) * Weights::bytes};
  }

  [[nodiscard]] TEGULA_DEVICE StateTile b_tile(Cursor at) const { return {stage(at)}; }
  [[nodiscard]] TEGULA_DEVICE StateTile c_tile(Cursor at) const { return {stage(at) + StateTile::bytes}; }
  [[nodiscard]] TEGULA_DEVICE SlabTile x_tile(Cursor at, int slab) const {
    return {stage(at) + x_offset + slab * SlabTile::bytes};
  }
  [[nodiscard]] TEGULA_DEVICE SlabTile z_tile(Cursor at, int slab) const {
    return {stage(at) + z_offset + slab * SlabTile::bytes};
  }
  [[nodiscard]] TEGULA_DEVICE MaskTile mask_tile(Cursor at, int mask) const {
    return {stage(at) + mask_offset + mask * MaskTile::bytes};
  }

 private:
  TEGULA_DEVICE static StageBarriers barriers(int index) {
    return {shared_memory() + index * commands * Barrier::bytes};
  }
  [[nodiscard]] TEGULA_DEVICE Shared stage(Cursor at) const {
    return shared_memory() + control_bytes + at.stage * stage_bytes;
  }
};

/// Steps one warp through the block's chunks, and through the three rings.
template <class Block>
class Chunks {
 public:
  Cursor stage;
  Cursor weights;
  Span span;      ///< Of the current run.
  int token = 0;  ///< The current chunk's first.

  TEGULA_DEVICE explicit Chunks(const Block& block) : block_(block) { open_run(); }

  [[nodiscard]] TEGULA_DEVICE bool any() const { return (span.flags & Span::stop) == 0; }
  [[nodiscard]] TEGULA_DEVICE int count() const { return std::min(span.end - token, int{chunk_tokens}); }
  [[nodiscard]] TEGULA_DEVICE Command command() const { return Block::command(command_); }

  /// False if that was the run's last chunk; `next_run` follows then.
  TEGULA_DEVICE bool next_chunk() {
    stage.advance(block_.stages);
    weights.advance(Block::weight_sets);
    token += chunk_tokens;
    return token < span.end;
  }

  TEGULA_DEVICE void next_run() {
    Block::obeyed()[command_].arrive_warp();
    command_.advance(Block::commands);
    open_run();
  }

 private:
  // The shuffles tell the compiler that all lanes agree, so that what follows from these costs no vector registers.
  TEGULA_DEVICE void open_run() {
    Block::planned().wait(command_);
    const Span read = command().span();
    span = {shuffle(read.flags, 0), shuffle(read.begin, 0), shuffle(read.end, 0), shuffle(read.slabs, 0)};
    token = span.begin;
  }

  const Block& block_;
  Cursor command_;
};

}  // namespace tegula::ssd::sm90
