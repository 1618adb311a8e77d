// The roles and barriers of a block, for every cache format. docs/mla-hopper.md explains the schedule.
#pragma once

#include "mla/split.h"

namespace tegula::mla::sm90 {

using namespace tile;

/// A block is four warpgroups: two for the values, one for the scores, and the loader.
constexpr int score_group = 2;
constexpr int loader_group = 3;
constexpr int block_threads = 4 * warpgroup_size;

/// The value groups, and the halves of the columns that they sum.
constexpr int left = 0;
constexpr int right = 1;

/// Each of the loader's warps owns this many keys of a stage.
constexpr int warp_keys = tile_keys / warpgroup_warps;

/// A RoPE part is padded with zeros to this many columns.
constexpr int rope_columns = 64;

constexpr int max_stages = 4;
constexpr int open_pieces = 2;

/// The registers of each role's threads.
struct Budget {
  int values;
  int scores;
  int loader = 48;
};

/// A light block holds at most this many rows, and leaves registers free for a block of the combining kernel.
constexpr int light_rows = 32;

TEGULA_DEVICE int group_thread() { return thread_index() & (warpgroup_size - 1); }

/// For a value that all lanes have: tells the compiler so, which lets it keep descriptors in uniform registers.
TEGULA_DEVICE int uniform(int value) { return shuffle(value, 0); }

/// The same value, but new to the compiler. It then works out what follows from it on the spot, instead of holding all
/// that in registers from outside every loop.
TEGULA_DEVICE int afresh(int value) { return shuffle(value, lane_index()); }

TEGULA_DEVICE void sync_group(int group) { sync_threads(1 + group, warpgroup_size); }

/// The ballot tells the compiler that all lanes agree.
TEGULA_DEVICE bool any_in_group(int group, bool vote) {
  return ballot(any_of_threads(1 + group, warpgroup_size, vote)) != 0;
}

/// The step before.
TEGULA_DEVICE Cursor before(Cursor step, int stages) {
  return step.stage > 0 ? Cursor{step.stage - 1, step.parity} : Cursor{stages - 1, step.parity ^ 1};
}

/// The start of shared memory. A format with one ring of stages uses the left barriers.
struct Control {
  static constexpr int arrays = 12;
  static constexpr int present_at = arrays * max_stages * Barrier::bytes;
  static constexpr int moved_at = present_at + max_stages * sizeof(uint64_t);
  static constexpr int scratch_at = round_up(moved_at + (max_stages + 1) * warpgroup_warps, 16);
  static constexpr int pieces_at = scratch_at + share_scratch_bytes<warpgroup_size>;
  static constexpr int end = pieces_at + (open_pieces + 1) * sizeof(Piece);

  TEGULA_DEVICE static StageBarriers array(int index) {
    return {shared_memory() + index * max_stages * Barrier::bytes};
  }

  /// Loader to score group: a stage has landed.
  TEGULA_DEVICE static StageBarriers landed(int side) { return array(side); }

  /// Score group to value groups: a step's weights and factors are ready.
  TEGULA_DEVICE static StageBarriers weighed() { return array(2); }

  /// The same, in a wide loop: the next step's scores are nearly done, so a product would run during their softmax.
  TEGULA_DEVICE static StageBarriers due() { return array(3); }

  /// Right value group to the left one, if both hold back: its product has started.
  TEGULA_DEVICE static StageBarriers started() { return array(8); }

  /// For each piece. Loader to all: its record is written. Left value group to the others: so are its endings. Score
  /// group to both value groups: so are its normalizers. Value groups to loader: its record is free.
  TEGULA_DEVICE static StageBarriers opened() { return array(4); }
  TEGULA_DEVICE static StageBarriers placed() { return array(5); }
  TEGULA_DEVICE static StageBarriers ended() { return array(6); }
  TEGULA_DEVICE static StageBarriers closed() { return array(9); }

  /// Value groups to loader. Each warp arrives twice: in a pair, once in each block. Both groups release a left stage.
  TEGULA_DEVICE static StageBarriers released(int side) { return array(11 - side); }

  /// Score group to loader: the grid before this one has finished.
  TEGULA_DEVICE static Barrier inputs_ready() { return array(7)[{}]; }

  TEGULA_DEVICE static void init() {
    const int index = warp_index();
    if (index < arrays && elect_lane()) {
      array(index).init(max_stages, warpgroup_warps * (index == 11 ? 4 : index >= 9 ? 2 : 1));
      fence_shared_for_async();
    }
  }

  /// A bit for each key of a sparse call's step: whether it counts.
  TEGULA_DEVICE static Shared present(Cursor step) {
    return shared_memory() + present_at + step.stage * sizeof(uint64_t);
  }

  /// Whether a step has moved the base of a row, so that its factors apply: a byte from each warp of the score group.
  TEGULA_DEVICE static Shared moved(Cursor step, int warp) {
    return shared_memory() + moved_at + step.stage * warpgroup_warps + warp;
  }

  /// The loader's own.
  TEGULA_DEVICE static Shared votes() { return moved({max_stages}, 0); }
  TEGULA_DEVICE static Shared scratch() { return shared_memory() + scratch_at; }
  TEGULA_DEVICE static Shared bundle() { return record({open_pieces}); }

  TEGULA_DEVICE static Shared record(Cursor piece) { return shared_memory() + pieces_at + piece.stage * sizeof(Piece); }
  TEGULA_DEVICE static Piece piece(Cursor piece) { return load_record<Piece>(record(piece)); }

  /// Calls `body(tiles)` for each piece that the loader opens, with `at` on it.
  template <class Body>
  TEGULA_DEVICE static void for_each_piece(Cursor& at, Body body) {
    TEGULA_NO_UNROLL
    for (;; at.advance(open_pieces)) {
      opened().wait(at);
      const int tiles = uniform(piece(at).tiles);
      if (tiles == 0) return;
      body(tiles);
    }
  }

  /// Ends a loader warp's part in filling a stage, to which TMA is to bring `bytes` for it.
  TEGULA_DEVICE static void hand_over(Barrier landed, int bytes) {
    sync_warp();
    if (elect_lane()) landed.arrive_and_expect(bytes);
  }

  /// A loader warp's part of `present`.
  TEGULA_DEVICE static void mark_present(Cursor step, uint16_t bits) {
    if (lane_index() == 0) store_shared(present(step) + group_thread() / warp_size * int{sizeof(bits)}, bits);
  }

  /// A value group's warp is done with a stage.
  TEGULA_DEVICE static void release(Barrier released, bool paired) {
    sync_warp();
    if (lane_index() >= 2) return;
    if (paired) {
      released.release_in_block(lane_index());
    } else {
      released.arrive();
    }
  }
};

}  // namespace tegula::mla::sm90
