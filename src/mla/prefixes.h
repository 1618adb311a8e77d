// The layout of a schedule: a guess at which requests begin with the same pages. Decode kernels check the guess.
#pragma once

#include <algorithm>

#include "mla/problem.h"

namespace tegula::mla {

/// Keys are dealt out, and shared, in tiles of this many.
constexpr int tile_keys = 64;

/// Requests are put in an order that brings those with common prefixes together. A bundle is a run of that order,
/// whose members share their first tiles. Reads are clamped, so that no contents lead out of bounds.
struct Schedule {
  /// Entry i holds facts about position i of the order, and about request i.
  struct Entry {
    int request;       ///< At this position.
    int members;       ///< Of the bundle that starts at this position; 0 if none does.
    int bundle_tiles;  ///< The tiles that this bundle shares.
    int shared_tiles;  ///< The tiles that request i leaves to its bundle.
    int link;          ///< The tiles that the requests at this position and the next have in common.
  };

  Entry* entries = nullptr;
  int batch = 0;

  TEGULA_HOST_DEVICE explicit operator bool() const { return entries != nullptr; }

  [[nodiscard]] TEGULA_HOST_DEVICE int request(int position) const {
    return std::clamp(entries[position].request, 0, batch - 1);
  }
  [[nodiscard]] TEGULA_HOST_DEVICE int members(int position) const {
    return std::clamp(entries[position].members, 0, batch - position);
  }
  [[nodiscard]] TEGULA_HOST_DEVICE int bundle_tiles(int position) const {
    return clamp_tiles(entries[position].bundle_tiles);
  }
  [[nodiscard]] TEGULA_HOST_DEVICE int shared_tiles(int request) const {
    return entries != nullptr ? clamp_tiles(entries[request].shared_tiles) : 0;
  }

 private:
  TEGULA_HOST_DEVICE static int clamp_tiles(int tiles) { return std::clamp(tiles, 0, Problem::max_length / tile_keys); }
};

/// Writes `Problem::schedule` from the lengths and pages alone.
extern const Kernel<Problem> schedule_gpu;

}  // namespace tegula::mla
