// What the kernels of the Hopper backward pass leave for each other in the workspace. Rows are cut into frames of 128
// tokens, on a grid that ignores sequences, and a frame into runs of one sequence each.
#pragma once

#include "ssd/backward_problem.h"
#include "ssd/sm90/weights.h"

namespace tegula::ssd::sm90::backward {

constexpr int half_tokens = chunk_tokens;
constexpr int frame_tokens = 2 * half_tokens;

/// Places of a state other than an entry of the workspace. TMA reads zeros at `no_entry`.
constexpr int no_entry = -1;

/// Where the frame's own dx goes later, with the state's axis for the tokens'. A gradient lies in the second half.
constexpr int entry_in_dx = -2;

struct alignas(16) Place {
  int row;
  int token;
  int head;  ///< Or group.
  int channel;

  template <class T>
  [[nodiscard]] TEGULA_DEVICE T* in(const View<4>& view) const {
    return reinterpret_cast<T*>(view.at<uint16_t>(row, token, head, channel));
  }
};

/// A run that is not empty.
struct alignas(16) FrameRun {
  int begin;  ///< Counted from the frame's start, as is `end`.
  int end;
  int state_entry;     ///< The state before the run.
  int gradient_entry;  ///< The gradient of the state after it.
};

/// What the boundary pass needs besides.
struct alignas(16) RunEnds {
  int opens;
  int closes;
  int initial_slot;
  int final_slot;
};

struct ListedRun {
  FrameRun run;
  RunEnds ends;
};

/// What dt makes of one frame of one head, in the order of `TokenValues`. Tokens past the row's end have steps of 0.
struct FrameWeights {
  static constexpr int vector_bytes = frame_tokens * sizeof(float);
  static constexpr int bytes = 2 * vector_bytes + 16;

  Shared base;

  /// The running sum of log2 decays, from the start of each token's run.
  [[nodiscard]] TEGULA_DEVICE TokenValues log_decay() const { return {base}; }
  [[nodiscard]] TEGULA_DEVICE TokenValues step() const { return {base + vector_bytes}; }
  [[nodiscard]] TEGULA_DEVICE Shared skip() const { return base + 2 * vector_bytes; }  ///< D, if a head has just one.
  [[nodiscard]] TEGULA_DEVICE Shared rate() const { return skip() + 4; }               ///< A
};

/// One frame's share of dA, ddt_bias and dD, for one head.
struct alignas(16) HeadSums {
  float a = 0;
  float bias = 0;
  float skip = 0;

  TEGULA_DEVICE void operator+=(const HeadSums& other) {
    a += other.a;
    bias += other.bias;
    skip += other.skip;
  }
};

/// A warp holds a value for each token of a frame as four neighbours a lane.
constexpr int lane_tokens = frame_tokens / warp_size;
using LaneTokens = Vector<float, lane_tokens>;

TEGULA_DEVICE int lane_token(int i) { return lane_index() * lane_tokens + i; }

TEGULA_DEVICE LaneTokens load_lane_tokens(TokenValues values) {
  const auto low = load_shared<Vector<float, 2>>(values.at(lane_token(0)));
  const auto high = load_shared<Vector<float, 2>>(values.at(lane_token(0)) + TokenValues::offset(2));
  return {{low[0], low[1], high[0], high[1]}};
}

TEGULA_DEVICE void store_lane_tokens(TokenValues target, LaneTokens values) {
  store_shared(target.at(lane_token(0)), Vector<float, 2>{{values[0], values[1]}});
  store_shared(target.at(lane_token(0)) + TokenValues::offset(2), Vector<float, 2>{{values[2], values[3]}});
}

/// x, dy, dx, B and C move in tiles of a whole frame, 64 columns at a time.
template <Half T>
using FrameTile = SharedTile<T, frame_tokens, slab_channels>;
template <Half T>
using FrameView = TmaView<FrameTile<T>, 4>;

/// States and their gradients are rounded to the inputs' type, and lie as [state][channel].
template <Half T, int State>
using StateTile = SharedTile<T, State, slab_channels>;
template <Half T, int State>
using StateView = TmaView<StateTile<T, State>, 4>;

/// For float16: what one of the two scans finds out about a slab of a run.
struct alignas(8) Extent {
  float tokens;       ///< A bound on x * d, or on dy.
  float state_scale;  ///< What S, or dS, was divided by.
};

struct alignas(16) Extents {
  Extent forward;
  Extent backward;
};

/// The frames of each row that a pair of launches takes. Rounds go from the rows' ends to their starts, and share the
/// workspace's entries for gradients.
struct Round {
  int first;
  int frames;
};

/// Frames are numbered over all rows.
struct Frames {
  int per_row;
  int per_round;
  int most_runs;
  int head_slabs;
  int state_parts;  ///< Launches of the main kernel, for some columns of the state each.

  // Where these hold, only a row's last frame, if it is short, has an entry in the workspace.
  bool states_in_dx;
  bool gradients_in_dx;

  // The workspace's entries: the gradient at the end of each frame of a round, and then these.
  int first_state;
  int first_initial;  ///< By slot, for sequences that start inside a frame.
  int first_final;

  int* run_counts;
  ListedRun* runs;     ///< [frame][most_runs]
  float* carried;      ///< With several rounds: the gradient between two, for each scan.
  std::byte* weights;  ///< [frame][head], as is `slopes`.
  LaneTokens* slopes;  ///< The derivative of each step by its dt.
  Extents* extents;    ///< [frame][most_runs][slab][state_parts]

  [[nodiscard]] TEGULA_DEVICE int runs_in(int frame) const {
    return most_runs == 1 ? 1 : shuffle(load_global(run_counts + frame), 0);
  }
  [[nodiscard]] TEGULA_DEVICE ListedRun* listed(int frame, int run) const {
    return runs + int64_t{frame} * most_runs + run;
  }
  [[nodiscard]] TEGULA_DEVICE std::byte* weights_of(const Problem& problem, int frame, int head) const {
    return weights + (int64_t{frame} * problem.heads + head) * FrameWeights::bytes;
  }

  /// `slab` is counted over all heads.
  [[nodiscard]] TEGULA_DEVICE Extents* extents_of(const Problem& problem, int frame, int run, int slab,
                                                  int part) const {
    return extents + ((int64_t{frame} * most_runs + run) * problem.heads * head_slabs + slab) * state_parts + part;
  }

  /// This lane's.
  [[nodiscard]] TEGULA_DEVICE LaneTokens* slopes_of(const Problem& problem, int frame, int head) const {
    return slopes + (int64_t{frame} * problem.heads + head) * warp_size + lane_index();
  }
};

/// The rows of a tile outside a run belong to other sequences. A zero weight would not stop their Inf or NaN.
template <int Threads, class Tile>
TEGULA_DEVICE void clear_outside(Tile tile, int begin, int end, int thread) {
  using Piece = Vector<uint32_t, 4>;
  constexpr int row_bytes = Tile::swizzle_bytes;  // In each panel. The swizzle keeps a row's pieces in it.
  const int kept_bytes = (end - begin) * row_bytes;
  TEGULA_NO_UNROLL
  for (int byte = thread * int{sizeof(Piece)}; byte < Tile::panel_stride - kept_bytes;
       byte += Threads * sizeof(Piece)) {
    const Shared piece = tile.base + (byte < begin * row_bytes ? byte : byte + kept_bytes);
    TEGULA_UNROLL
    for (int panel = 0; panel < Tile::bytes; panel += Tile::panel_stride) store_shared(piece + panel, Piece{});
  }
}

}  // namespace tegula::ssd::sm90::backward
