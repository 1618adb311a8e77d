// Barriers in shared memory, and the ring of stages that producers and consumers pass through them.
#pragma once

#include "tegula/tile/arch/target.h"

namespace tegula::tile {

/// A phase ends when all its arrivals are in and all the bytes that it expects have landed; then the next begins.
struct Barrier {
  static constexpr int bytes = 8;

  Shared address;

  /// One thread does this; `fence_shared_for_async` and a barrier of the block (or cluster) come before any use.
  TEGULA_DEVICE void init(int arrivals) const { arch::barrier_init(address, arrivals); }

  TEGULA_DEVICE void arrive() const { arch::barrier_arrive(address); }
  TEGULA_DEVICE void arrive_in_block(int rank) const { arch::barrier_arrive(in_block(address, rank)); }
  TEGULA_DEVICE void expect(int count) const { arch::barrier_expect(address, count); }
  TEGULA_DEVICE void arrive_and_expect(int count) const { arch::barrier_arrive_expect(address, count); }

  /// Makes the phase wait for this thread's `copy_async` calls so far. The thread's own arrival comes after.
  TEGULA_DEVICE void include_copies() const { arch::barrier_include_copies(address); }

  /// `arrive_in_block` for a reader that frees a stage: cheaper, since it publishes no writes.
  TEGULA_DEVICE void release_in_block(int rank) const { arch::barrier_release(in_block(address, rank)); }

  /// One arrival for the whole warp, after every lane's accesses.
  TEGULA_DEVICE void arrive_warp() const {
    sync_warp();
    if (elect_lane()) arrive();
  }

  /// Waits for the end of a phase: parity 0 for the first, 1 for the second, and so on.
  TEGULA_DEVICE void wait(int parity) const { arch::barrier_wait(address, parity); }

  /// Whether `wait` would return at once. If so, it need not be called.
  [[nodiscard]] TEGULA_DEVICE bool is_over(int parity) const { return arch::barrier_test(address, parity); }

  /// Like `wait`, where other blocks of the cluster wrote what is read next.
  TEGULA_DEVICE void wait_for_cluster(int parity) const { arch::barrier_wait_cluster(address, parity); }
};

/// A place in a ring of stages. Each role keeps its own.
struct Cursor {
  int stage = 0;
  int parity = 0;

  TEGULA_DEVICE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

/// One barrier for each stage of a ring: a hand-over from one role to the next.
struct StageBarriers {
  Shared base;

  TEGULA_DEVICE void init(int stages, int arrivals) const {
    for (int stage = 0; stage < stages; ++stage) (*this)[{stage}].init(arrivals);
  }

  TEGULA_DEVICE Barrier operator[](Cursor cursor) const { return {base + cursor.stage * Barrier::bytes}; }

  /// Waits for the hand-over in the cursor's own turn of the ring.
  TEGULA_DEVICE void wait(Cursor cursor) const { (*this)[cursor].wait(cursor.parity); }

  [[nodiscard]] TEGULA_DEVICE bool is_over(Cursor cursor) const { return (*this)[cursor].is_over(cursor.parity); }

  /// Waits for the hand-over in the turn before, as a producer does for a free stage. The first turn passes at once.
  TEGULA_DEVICE void wait_previous_turn(Cursor cursor) const { (*this)[cursor].wait(cursor.parity ^ 1); }
};

TEGULA_DEVICE void sync_cluster() {
  arrive_cluster();
  wait_cluster();
}

}  // namespace tegula::tile
