// The layout of a schedule: a guess at which requests begin with the same pages. Decode kernels check the guess.
#pragma once

#include "mla/problem.h"

namespace tegula::mla {

/// Keys are dealt out, and shared, in tiles of this many.
constexpr int tile_keys = 64;

/// Requests are put in an order that brings those with common prefixes together. A bundle is a run of that order,
/// whose members share their first tiles. Reads are clamped, so that no contents lead out of bounds.
struct Schedule {
  /// Entry i holds facts about position i of the order, about bundle i, and about request i.
  struct Entry {
    int request;       ///< At this position.
    int members;       ///< Of this bundle; 0 past the last one.
    int bundle_tiles;  ///< The tiles that they share.
    int shared_tiles;  ///< The tiles that this request leaves to its bundle.
    int bundle_start;  ///< The position of this bundle's first member.
    int link;          ///< The tiles that the requests at this position and the next have in common.
  };

  Entry* entries = nullptr;
  int batch = 0;

  TEGULA_HOST_DEVICE explicit operator bool() const { return entries != nullptr; }

  /// The request that is a bundle's `index`-th member.
  [[nodiscard]] TEGULA_HOST_DEVICE int member(int bundle, int index) const {
    return below_batch(entries[below_batch(below_batch(entries[bundle].bundle_start) + index)].request);
  }
  [[nodiscard]] TEGULA_HOST_DEVICE int members(int bundle) const { return within(entries[bundle].members, 0, batch); }
  [[nodiscard]] TEGULA_HOST_DEVICE int bundle_tiles(int bundle) const {
    return clamp_tiles(entries[bundle].bundle_tiles);
  }
  [[nodiscard]] TEGULA_HOST_DEVICE int shared_tiles(int request) const {
    return entries != nullptr ? clamp_tiles(entries[request].shared_tiles) : 0;
  }

 private:
  [[nodiscard]] TEGULA_HOST_DEVICE int below_batch(int index) const { return within(index, 0, batch - 1); }
  TEGULA_HOST_DEVICE static int clamp_tiles(int tiles) { return within(tiles, 0, Problem::max_length / tile_keys); }
};

/// Writes `Problem::schedule` from the lengths and pages alone.
extern const Kernel<Problem> schedule_gpu;

}  // namespace tegula::mla
