// What the weighers tell the masker and the scanners about one chunk.
#pragma once

#include "tegula/tile/tile.h"

#include "ssd/schedule.h"

namespace tegula::ssd::sm90 {

using namespace tile;  // NOLINT(google-build-using-namespace)

/// The mask is worked out in squares of this many tokens a side.
constexpr int mask_square = Lanes::strip_rows;

/// The same column of a tile that starts `Columns * blocks` further left.
template <int Columns>
TEGULA_DEVICE Column shifted(Column column, int blocks) {
  return {column + Columns * blocks, column.slot + ColumnMap<Columns>::slots * blocks};
}

/// A value for each token of a chunk. In each square's worth of tokens, the four that a lane holds as columns of a
/// register tile lie side by side, so that one load fetches them: under wgmma, every trip to shared memory is slow.
struct TokenValues {
  using Four = Vector<float, 4>;
  static constexpr int bytes = chunk_tokens * sizeof(float);

  Shared base;

  TEGULA_DEVICE static int offset(unsigned token) {
    return static_cast<int>(sizeof(float) * ((token & ~14U) | (token & 6U) << 1 | (token & 8U) >> 2));
  }
  [[nodiscard]] TEGULA_DEVICE Shared at(unsigned token) const { return base + offset(token); }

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
  [[nodiscard]] TEGULA_DEVICE TokenValues decay() const { return vector(1); }      ///< 2^c / mask_scale
  [[nodiscard]] TEGULA_DEVICE TokenValues step() const { return vector(2); }       ///< d / step_scale

  /// The step, decayed to the last token of its square; and c at each of those four tokens.
  [[nodiscard]] TEGULA_DEVICE TokenValues carried_step() const { return vector(3); }
  [[nodiscard]] TEGULA_DEVICE Shared square_ends() const { return vector(6).base; }

  /// d * 2^(c[63] - c) / intake_scale: how much of a token is in the state at the chunk's end. Two tokens share a
  /// `SplitFactor`.
  [[nodiscard]] TEGULA_DEVICE TokenValues intake() const { return vector(4); }

  [[nodiscard]] TEGULA_DEVICE Shared total_decay() const { return square_ends() + 24; }  ///< 2^c[63]

  // For float16 only; see range.h. The masker writes the first, which each row of its mask was divided by, and `decay`.
  [[nodiscard]] TEGULA_DEVICE TokenValues mask_scale() const { return vector(5); }
  [[nodiscard]] TEGULA_DEVICE Shared step_scale() const { return square_ends() + 16; }
  [[nodiscard]] TEGULA_DEVICE Shared intake_scale() const { return square_ends() + 20; }

 private:
  [[nodiscard]] TEGULA_DEVICE TokenValues vector(int index) const { return {base + index * TokenValues::bytes}; }
};

}  // namespace tegula::ssd::sm90
