// What the roles of a Hopper scan block share: its parameters, and three rings in its shared memory.
//
//   commands, one for each run:   planner -> planned -> every other role -> obeyed
//   weights, one for each chunk:  weighers -> weighed -> masker, scanners ... mover -> retired
//   stages, one for each chunk:   mover -> loaded -> masker -> masked -> scanners -> done -> mover
//
// The first two are longer than the third, so that index tensors and dt are read well ahead of their use.
#pragma once

#include "tegula/tile/tile.h"

#include "ssd/schedule.h"

namespace tegula::ssd::sm90 {

using namespace tile;  // NOLINT(google-build-using-namespace)

/// The mask is worked out in squares of this many tokens a side.
constexpr int mask_square = Lanes::strip_rows;

enum class Pass : uint8_t {
  summary,  ///< From a zero state, finds each piece's final state and total decay.
  output,
};

/// The tokens of a run, and what happens to the state around them. An empty run has one empty chunk.
struct alignas(16) Span {
  enum : int {
    stop = 1,              ///< There is no more work.
    starts_from_zero = 2,  ///< With none of these three, the state carries on from the run before.
    starts_from_pool = 4,
    starts_from_workspace = 8,
    writes_state = 16,
    starts = starts_from_zero | starts_from_pool | starts_from_workspace,
  };

  int flags;
  int begin;
  int end;
  int slabs;
};

/// Where a run's state comes from and goes to, if its flags say that it does.
struct alignas(16) Slots {
  int start;  ///< In the pool or the workspace. In the summary pass, the value for `Summary::start`.
  int final;
  int saved;
  int piece;
};

/// What the summary pass finds out about one slab of one piece, besides its state.
struct alignas(8) Summary {
  static constexpr int carries_on = -2;

  float decay;
  int start;  ///< The initial slot, or `no_slot`, of the last sequence that starts in the piece; or `carries_on`.
};

struct Workspace {
  float* states;  ///< [index][64][padded state], numbered by the schedule.
  Summary* summaries;
};

/// A value for each token of a chunk. In each square's worth of tokens, the four that a lane holds as columns of a
/// register tile lie side by side, so that one load fetches them: under wgmma, every trip to shared memory is slow.
struct TokenValues {
  using Four = Vector<float, 4>;
  static constexpr int bytes = chunk_tokens * sizeof(float);

  Shared base;

  [[nodiscard]] TEGULA_DEVICE Shared at(unsigned token) const {
    return base + static_cast<int>(sizeof(float) * ((token & ~14U) | (token & 6U) << 1 | (token & 8U) >> 2));
  }

  /// This lane's four of one square.
  template <class Values = Four>
  [[nodiscard]] TEGULA_DEVICE Values square(int index) const {
    return load_shared<Values>(at(ColumnMap<mask_square>::at(0)) + index * mask_square * int{sizeof(float)});
  }

  template <int Tokens = chunk_tokens>
  [[nodiscard]] TEGULA_DEVICE PerColumn<Tokens> per_column(int first_square = 0) const {
    PerColumn<Tokens> result;
    TEGULA_UNROLL
    for (int index = 0; index < Tokens / mask_square; ++index) {
      const Four four = square(first_square + index);
      TEGULA_UNROLL
      for (int i = 0; i < 4; ++i) result.values[4 * index + i] = four[i];
    }
    return result;
  }
};

/// What dt makes of one chunk of one head. With c the running sum of log2 decays from the chunk's start:
struct Weights {
  static constexpr int bytes = 6 * TokenValues::bytes + 32;

  Shared base;

  [[nodiscard]] TEGULA_DEVICE TokenValues log_decay() const { return vector(0); }  ///< c
  [[nodiscard]] TEGULA_DEVICE TokenValues decay() const { return vector(1); }      ///< 2^c
  [[nodiscard]] TEGULA_DEVICE TokenValues step() const { return vector(2); }       ///< d / step_scale

  /// The step, decayed to the last token of its square; and c at each of those four tokens.
  [[nodiscard]] TEGULA_DEVICE TokenValues carried_step() const { return vector(3); }
  [[nodiscard]] TEGULA_DEVICE Shared square_ends() const { return vector(6).base; }

  /// d * 2^(c[63] - c) / intake_scale: how much of a token is in the state at the chunk's end. Two tokens share a
  /// `SplitFactor`.
  [[nodiscard]] TEGULA_DEVICE TokenValues intake() const { return vector(4); }

  // For float16 only; see sm90_range.h. The masker writes the first: what each row of its mask was divided by.
  [[nodiscard]] TEGULA_DEVICE TokenValues mask_scale() const { return vector(5); }
  [[nodiscard]] TEGULA_DEVICE Shared step_scale() const { return square_ends() + 16; }
  [[nodiscard]] TEGULA_DEVICE Shared intake_scale() const { return square_ends() + 20; }

 private:
  [[nodiscard]] TEGULA_DEVICE TokenValues vector(int index) const { return {base + index * TokenValues::bytes}; }
};

struct Command {
  static constexpr int bytes = sizeof(Span) + sizeof(Unit) + sizeof(Slots);

  Shared base;

  [[nodiscard]] TEGULA_DEVICE Span span() const { return load_shared<Span>(base); }
  [[nodiscard]] TEGULA_DEVICE Unit unit() const { return load_shared<Unit>(base + 16); }
  [[nodiscard]] TEGULA_DEVICE Slots slots() const { return load_shared<Slots>(base + 32); }

  TEGULA_DEVICE void write(Span span, Unit unit, Slots slots) const {
    store_shared(base, span);
    store_shared(base + 16, unit);
    store_shared(base + 32, slots);
  }
};

template <Half T, int State, Pass ThisPass>
struct Block {
  using Element = T;
  using StateTile = SharedTile<T, chunk_tokens, State>;         ///< B or C.
  using SlabTile = SharedTile<T, chunk_tokens, slab_channels>;  ///< x, which out replaces; or z.
  using MaskTile = SharedTile<T, chunk_tokens, chunk_tokens>;

  static constexpr int state = State;
  static constexpr bool has_output = ThisPass == Pass::output;
  static constexpr int commands = 8;
  static constexpr int weight_sets = has_output && State > 128 ? 6 : 8;
  static constexpr int max_stages = has_output ? 4 : 6;

  // No ring has more places than that of the commands, so each kind of barrier gets that many.
  static constexpr int commands_offset = 7 * commands * Barrier::bytes;
  static constexpr int weights_offset = commands_offset + commands * Command::bytes;
  static constexpr int control_bytes = round_up(weights_offset + weight_sets * max_width * Weights::bytes, 1024);

  TmaView<SlabTile, 4> x;
  TmaView<SlabTile, 4> z;
  TmaView<SlabTile, 4> out;
  TmaView<SlabTile, 4> B;
  TmaView<SlabTile, 4> C;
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

  /// Called by one warp. Warps arrive once each, but the mover reads every command twice.
  TEGULA_DEVICE void init_barriers() const {
    const int computing_warps = (1 + schedule.width) * warpgroup_warps;
    const Cursor own{lane_index()};
    if (own.stage >= commands) return;
    planned()[own].init(1);
    obeyed()[own].init(2 + schedule.width + computing_warps);
    weighed()[own].init(schedule.width);
    retired()[own].init(1);
    loaded()[own].init(1);
    masked()[own].init(warpgroup_warps);
    done()[own].init(computing_warps);
    fence_shared_for_async();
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

/// The same column of a tile that starts `Columns * blocks` further left.
template <int Columns>
TEGULA_DEVICE Column shifted(Column column, int blocks) {
  return {column + Columns * blocks, column.slot + ColumnMap<Columns>::slots * blocks};
}

}  // namespace tegula::ssd::sm90
