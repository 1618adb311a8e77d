// What the roles of the backward pass's main kernel share: its parameters, its work and its shared memory.
//
//   B and C, for each run:  loader -> group_loaded -> halves, finisher -> group_freed
//   two stages, by turns:   loader -> noted, loaded -> weigher -> weighed -> halves -> done -> storer   -> stored
//                                                                                          -> finisher -> finished
//
// A run has a turn for each slab, and then one in which its dB and dC leave through the stage. A stage's states are
// free at `done`, its x and dy at `stored`, and its notes at `finished`.
#pragma once

#include "ssd/sm90_backward/deal.h"
#include "ssd/sm90_backward/scales.h"

namespace tegula::ssd::sm90::backward {

struct alignas(16) Progress {
  int begin;  ///< Of the run, as is `end`.
  int end;
  int slabs_left;  ///< With this turn's.
  int is_last;     ///< Of the block's turns.

  /// Whether the frame has tokens of other runs. Zeros lie past the row's end.
  [[nodiscard]] TEGULA_DEVICE bool shares_frame(int tokens_left) const {
    return end - begin < smaller(tokens_left, int{frame_tokens});
  }
};

/// What the loader tells the other roles about a stage.
struct Turn {
  static constexpr int bytes = sizeof(Place) + sizeof(Progress);

  Shared base;

  /// The slab's corner. After the last slab: the item's, with the slot of its part in place of a channel.
  [[nodiscard]] TEGULA_DEVICE Place place() const { return load_shared<Place>(base); }
  [[nodiscard]] TEGULA_DEVICE Place uniform_place() const {
    const Place read = place();
    return {shuffle(read.row, 0), shuffle(read.token, 0), shuffle(read.head, 0), shuffle(read.channel, 0)};
  }
  [[nodiscard]] TEGULA_DEVICE Progress progress() const { return load_shared<Progress>(base + sizeof(Place)); }

  TEGULA_DEVICE void write(Place place, Progress progress) const {
    store_shared(base, place);
    store_shared(base + sizeof(Place), progress);
  }
};

/// What the halves tell the finisher about one slab. With W[j][i] = (x[j] . dy[i]) (B[j] . C[i]) 2^(c[i] - c[j]) for
/// j < i, S the state before the run and dS the gradient after it:
struct TokenSums {
  static constexpr int vector_bytes = FrameWeights::vector_bytes;
  static constexpr int half_columns = 160;  // The four warps have 64, 48, 32 and 16.
  static constexpr int bytes = 4 * vector_bytes + (slab_channels + 2 * half_columns) * sizeof(float);

  Shared base;

  [[nodiscard]] TEGULA_DEVICE SharedArray<float> to_later() const { return vector(0); }   ///< The sum of W[j] over i.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> to_itself() const { return vector(1); }  ///< x . dy
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> to_end() const { return vector(2); }     ///< x dS B * 2^(c[last] - c)

  /// dy S C * 2^c. The second half adds the sum of d[j] W[j] over the first half.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> from_start() const { return vector(3); }

  /// S . dS, for each channel.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> start_to_end() const { return vector(4); }

  /// The sum of d[j] W[j] over one warp's tokens j, for the tokens of its half from its own first on.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> from_earlier(int half, int warp) const {
    return start_to_end().from(slab_channels + half * half_columns + warp * (7 - warp) * 8);
  }

 private:
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> vector(int index) const { return {base + index * vector_bytes}; }
};

template <Half T, int State>
struct Block {
  using Element = T;
  using SlabTile = FrameTile<T>;
  using HalfTile = SharedTile<T, half_tokens, slab_channels>;
  using GroupTile = SharedTile<T, frame_tokens, State>;
  using DotsTile = SharedTile<T, half_tokens, half_tokens>;
  using EntryTile = StateTile<T, State>;

  static constexpr int state = State;
  static constexpr int stages = 2;
  static constexpr int group_tiles = 4 * State / HalfTile::columns;
  static constexpr int half_warps = 2 * warpgroup_warps;
  static constexpr bool scaled = needs_scaling<T>;

  static constexpr int dots_offset = 2 * GroupTile::bytes;
  static constexpr int stages_offset = dots_offset + 3 * DotsTile::bytes;
  static constexpr int stage_bytes = 2 * SlabTile::bytes + 2 * EntryTile::bytes;
  static constexpr int notes_offset = stages_offset + stages * stage_bytes;
  static constexpr int extents_bytes = scaled ? sizeof(Extents) : 0;
  static constexpr int notes_bytes =
      FrameWeights::bytes + FrameWeights::vector_bytes + TokenSums::bytes + Turn::bytes + extents_bytes;
  static constexpr int diagonal_offset = notes_offset + stages * notes_bytes;
  static constexpr int opening_offset = diagonal_offset + FrameWeights::vector_bytes;
  static constexpr int scales_offset = opening_offset + Turn::bytes;
  static constexpr int barriers_offset = scales_offset + (scaled ? sizeof(RunScales) + 3 * Peak<half_warps>::bytes : 0);
  static constexpr int shared_bytes = barriers_offset + (6 * stages + 2) * Barrier::bytes;

  // Names of barriers among threads.
  static constexpr int halves_barrier = 1;
  TEGULA_DEVICE static int half_barrier(int half) { return 2 + half; }

  FrameView<T> x;
  FrameView<T> dy;
  TmaView<HalfTile, 4> outputs[3];  ///< dx, dB and dC
  FrameView<T> B;
  FrameView<T> C;
  StateView<T, State> states[2];  ///< The workspace's entries, and dx.
  BackwardProblem problem;
  Frames frames;
  Deal deal;
  HeadSums* head_sums;  ///< [frame][head]
  bool adds;            ///< dx and ddt already hold what other columns of the state give.

  TEGULA_DEVICE void prefetch_descriptors() const {
    const auto prefetch = [](const auto&... views) { (views.prefetch_descriptor(), ...); };
    prefetch(B, C, states[0], states[1], x, dy, outputs[0], outputs[1], outputs[2]);
  }

  [[nodiscard]] TEGULA_DEVICE int frame_of(const Place& place) const {
    return place.row * frames.per_row + place.token / frame_tokens;
  }
  [[nodiscard]] TEGULA_DEVICE const Extents* extents_of(int frame, int run, int head, int slab) const {
    return frames.extents_of(problem, frame, run, head * frames.head_slabs + slab, adds ? 1 : 0);
  }

  /// Calls `visit(stage, progress)` for each turn, once it has passed `ready`. The shuffles tell the compiler that a
  /// warp's lanes agree.
  template <class Visit>
  TEGULA_DEVICE static void for_each_turn(StageBarriers ready, Visit visit) {
    Cursor at;
    for (bool more = true; more; at.advance(stages)) {
      ready.wait(at);
      const Progress read = turn(at).progress();
      more = shuffle(read.is_last, 0) == 0;
      visit(at, Progress{shuffle(read.begin, 0), shuffle(read.end, 0), shuffle(read.slabs_left, 0)});
    }
  }

  TEGULA_DEVICE static StageBarriers loaded() { return barriers(0); }
  TEGULA_DEVICE static StageBarriers done() { return barriers(stages); }
  TEGULA_DEVICE static StageBarriers stored() { return barriers(2 * stages); }
  TEGULA_DEVICE static StageBarriers weighed() { return barriers(3 * stages); }
  TEGULA_DEVICE static StageBarriers noted() { return barriers(4 * stages); }
  TEGULA_DEVICE static StageBarriers finished() { return barriers(5 * stages); }
  TEGULA_DEVICE static StageBarriers group_loaded() { return barriers(6 * stages); }
  TEGULA_DEVICE static StageBarriers group_freed() { return barriers(6 * stages + 1); }

  TEGULA_DEVICE static Cursor stage_of(unsigned turn) {
    return {static_cast<int>(turn % stages), static_cast<int>(turn / stages % 2)};
  }

  TEGULA_DEVICE static void init_barriers() {
    loaded().init(stages, 1);
    done().init(stages, half_warps);
    stored().init(stages, 1);
    weighed().init(stages, 1);
    noted().init(stages, 1);
    finished().init(stages, 1);
    group_loaded().init(1, 1);
    group_freed().init(1, half_warps + 1);
    fence_shared_for_async();
  }

  TEGULA_DEVICE static GroupTile b_tile() { return {shared_memory()}; }
  TEGULA_DEVICE static GroupTile c_tile() { return {shared_memory() + GroupTile::bytes}; }

  /// B[j] . C[i] as [j][i]: within a half for j < i, from the first half to the second, and for j = i.
  TEGULA_DEVICE static DotsTile own_dots(int half) { return {shared_memory() + dots_offset + half * DotsTile::bytes}; }
  TEGULA_DEVICE static DotsTile cross_dots() { return own_dots(2); }
  TEGULA_DEVICE static SharedArray<float> diagonal_dots() { return {shared_memory() + diagonal_offset}; }

  /// The first turn of the run, which comes with B and C. It has the run's number in place of a channel.
  TEGULA_DEVICE static Turn opening() { return {shared_memory() + opening_offset}; }

  TEGULA_DEVICE static SlabTile x_tile(Cursor at) { return {shared_memory() + stages_offset + at.stage * stage_bytes}; }
  TEGULA_DEVICE static SlabTile dy_tile(Cursor at) { return {x_tile(at).base + SlabTile::bytes}; }

  /// Each half's dx takes the place of what only that half reads: the first's dy, and the second's x.
  TEGULA_DEVICE static HalfTile dx_tile(Cursor at, int half) {
    return {half == 0 ? dy_tile(at).base : x_tile(at).base + HalfTile::bytes};
  }

  /// dB and dC leave as [columns / 64][dB, dC][half].
  TEGULA_DEVICE static HalfTile group_tile(Cursor at, int index) { return {x_tile(at).base + index * HalfTile::bytes}; }

  TEGULA_DEVICE static EntryTile state_tile(Cursor at) { return {dy_tile(at).base + SlabTile::bytes}; }
  TEGULA_DEVICE static EntryTile gradient_tile(Cursor at) { return {state_tile(at).base + EntryTile::bytes}; }
  TEGULA_DEVICE static FrameWeights weights(Cursor at) {
    return {shared_memory() + notes_offset + at.stage * notes_bytes};
  }

  /// d * L from a token of the first half to one of the second is the product of their values here: d * 2^(c[63] - c),
  /// and 2^(c - c[63]).
  TEGULA_DEVICE static TokenValues across(Cursor at) { return {weights(at).base + FrameWeights::bytes}; }
  TEGULA_DEVICE static TokenSums sums(Cursor at) { return {across(at).base + FrameWeights::vector_bytes}; }
  TEGULA_DEVICE static Turn turn(Cursor at) { return {sums(at).base + TokenSums::bytes}; }

  // For float16 only. `peak` is room for the halves to find the run's scales.
  TEGULA_DEVICE static Shared extents(Cursor at) { return turn(at).base + Turn::bytes; }
  TEGULA_DEVICE static RunScales scales() { return load_shared<RunScales>(shared_memory() + scales_offset); }
  TEGULA_DEVICE static void set_scales(RunScales scales) { store_shared(shared_memory() + scales_offset, scales); }
  TEGULA_DEVICE static Shared peak(int index) {
    return shared_memory() + scales_offset + sizeof(RunScales) + index * Peak<half_warps>::bytes;
  }

 private:
  TEGULA_DEVICE static StageBarriers barriers(int index) {
    return {shared_memory() + barriers_offset + index * Barrier::bytes};
  }
};

}  // namespace tegula::ssd::sm90::backward
