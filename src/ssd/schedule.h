// How the Hopper scan deals its work to blocks. docs/ssd-hopper.md gives the reasons.
#pragma once

#include <algorithm>

#include "tegula/math/integer.h"

#include "ssd/problem.h"

namespace tegula::ssd {

constexpr int chunk_tokens = 64;
constexpr int slab_channels = 64;
constexpr int max_width = 2;

/// A slab is 64 channels of one head. A unit is `slabs` neighbouring ones, of one row and group, that a block runs
/// side by side.
struct Unit {
  int row;
  int group;
  int first_slab;  ///< Counted over all heads.
  int slabs;
};

/// What a block does at one go: tokens [from, to) of a unit.
struct Item {
  int unit;
  int from;
  int to;
  int part;  ///< Which segment, or which piece, of a split unit.
};

/// Units that fill whole waves of blocks run from end to end. The rest, too few for a wave, are split into segments.
/// A first pass then sums up every segment but the last, in pieces, from which a later segment works out its start.
struct Schedule {
  int slab_shift;  ///< A head has 2^slab_shift slabs.
  int group_slabs;
  int groups;
  int length;
  int width;  ///< Slabs in a full unit.
  int group_units;
  int whole_units;
  int split_units = 0;
  int segments = 1;
  int segment_pieces = 1;
  int piece_tokens = 0;
  bool chained = false;  ///< A launch between the two adds the pieces up.

  [[nodiscard]] TEGULA_HOST_DEVICE int head_of(int slab) const { return slab >> slab_shift; }
  [[nodiscard]] TEGULA_HOST_DEVICE int channel_of(int slab) const {
    return (slab & ((1 << slab_shift) - 1)) * slab_channels;
  }

  /// Slabs of one head have one decay mask between them.
  [[nodiscard]] TEGULA_HOST_DEVICE int masks() const { return slab_shift > 0 ? 1 : width; }

  [[nodiscard]] TEGULA_HOST_DEVICE Unit unit(int index) const {
    const int skipped = index % group_units * width;
    const int group = index / group_units % groups;
    return {index / group_units / groups, group, group * group_slabs + skipped, std::min(width, group_slabs - skipped)};
  }

  [[nodiscard]] TEGULA_HOST_DEVICE int unit_pieces() const { return (segments - 1) * segment_pieces; }
  [[nodiscard]] TEGULA_HOST_DEVICE int summary_items() const { return split_units * unit_pieces(); }
  [[nodiscard]] TEGULA_HOST_DEVICE int output_items() const { return whole_units + split_units * segments; }

  [[nodiscard]] TEGULA_HOST_DEVICE Item summary_item(int index) const { return part_of_unit(index, piece_tokens); }
  [[nodiscard]] TEGULA_HOST_DEVICE Item output_item(int index) const {
    if (index < whole_units) return {index, 0, length, 0};
    return part_of_unit(index - whole_units, piece_tokens * segment_pieces);
  }

  /// Numbers the slabs of all pieces; this is a piece's first.
  [[nodiscard]] TEGULA_HOST_DEVICE int piece_index(int unit, int piece) const {
    return (piece * split_units + unit - whole_units) * width;
  }

 private:
  // Neighbouring blocks get the same tokens of neighbouring units, so that they find B and C in L2.
  [[nodiscard]] TEGULA_HOST_DEVICE Item part_of_unit(int index, int tokens) const {
    const int part = index / split_units;
    const int from = part * tokens;
    return {whole_units + index % split_units, from, from + std::min(tokens, length - from), part};
  }
};

/// The state size that the kernel computes with; zeros fill the rest.
inline int padded_state(int state) { return state <= 64 ? 64 : state <= 128 ? 128 : 256; }

/// Whether `make_schedule` can number the problem's units.
bool can_schedule(const Problem& problem);

/// The schedule that a model of the kernel's time favours.
Schedule make_schedule(const Problem& problem, int multiprocessors);

}  // namespace tegula::ssd
