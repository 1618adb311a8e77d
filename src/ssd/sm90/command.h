// What the planner tells the other roles about one run.
#pragma once

#include "tegula/tile/tile.h"

#include "ssd/schedule.h"

namespace tegula::ssd::sm90 {

using namespace tile;  // NOLINT(google-build-using-namespace)

/// The tokens of a run, and what happens to the state around them. An empty run has one empty chunk.
struct alignas(16) Span {
  enum : int {
    stop = 1,              ///< There is no more work.
    starts_from_zero = 2,  ///< With none of these four, the state carries on from the run before.
    starts_from_pool = 4,
    starts_from_copy = 8,
    starts_from_pieces = 16,
    starts = starts_from_zero | starts_from_pool | starts_from_copy | starts_from_pieces,
    writes_state = 32,
    opens_sequence = 64,  ///< For the summary pass.
  };

  int flags;
  int begin;
  int end;
  int slabs;
};

/// Where a run's state comes from and goes to, if its flags say that it does.
struct alignas(16) Slots {
  int initial;
  int final;
  int saved;
  int piece;  ///< The one that is summed up, whose copy is read, or that is the last before the run.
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

}  // namespace tegula::ssd::sm90
