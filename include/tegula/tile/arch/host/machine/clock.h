// Vector clocks: what is certain to have happened before a point in a kernel, whatever the GPU's timing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tegula::tile::host {

/// Something that touches shared memory and counts its own time from 1: a warp, the loads that report to one
/// mbarrier, a warpgroup's products, or a thread's TMA stores.
using Actor = uint16_t;

/// For each actor, the latest time that is known to be over.
class Clock {
 public:
  uint32_t operator[](Actor actor) const { return actor < times_.size() ? times_[actor] : 0; }

  void raise(Actor actor, uint32_t time) {
    if (actor >= times_.size()) grow(actor + 1);
    times_[actor] = std::max(times_[actor], time);
  }

  /// Adds what `other` knows.
  [[gnu::noinline]] void merge(const Clock& other) {
    if (other.times_.size() > times_.size()) grow(other.times_.size());
    for (size_t i = 0; i < other.times_.size(); ++i) times_[i] = std::max(times_[i], other.times_[i]);
  }

  /// Keeps only what `other` knows too.
  void intersect(const Clock& other) {
    for (size_t i = 0; i < times_.size(); ++i) times_[i] = std::min(times_[i], other[static_cast<Actor>(i)]);
  }

 private:
  [[gnu::noinline]] void grow(size_t actors) { times_.resize(actors); }

  std::vector<uint32_t> times_;
};

/// One access to a word of shared memory. The empty one, at time 0, comes before everything.
struct Access {
  uint32_t time = 0;
  Actor actor = 0;
  uint8_t lane = 0;
  uint8_t bytes = 0;  ///< A bit for each byte of the word.
};

}  // namespace tegula::tile::host
