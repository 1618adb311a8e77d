// What dt makes of a head's tokens.
#pragma once

#include "tegula/math/split_factor.h"

#include "ssd/range.h"
#include "ssd/strands/steps.h"

namespace tegula::ssd::portable {

using namespace by_strands;  // NOLINT(google-build-using-namespace)

/// Whether each two intakes are kept as a `SplitFactor`, by which x is multiplied without being unpacked.
template <class T>
constexpr bool splits_intakes = !needs_scaling<T> && !TEGULA_CDNA;

/// Without output, the state decays only once in two chunks, unless its unit changes with each anyway.
template <class T, bool WithOutput>
constexpr int span = WithOutput || needs_scaling<T> ? chunk : 2 * chunk;

/// Rings in shared memory, with an entry for each token. c is the running sum of log2 decays from the start of the
/// token's span.
struct Weights {
  static constexpr int tokens = 8 * chunk;
  static constexpr int bytes = 4 * tokens * sizeof(float);

  tile::SharedArray<float> steps;  ///< d

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> sums() const { return steps.from(tokens); }  ///< c

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> decays() const { return steps.from(3 * tokens); }  ///< 2^c

  /// d * 2^(the last c - c): how much of a token is in the state at its span's end.
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> intakes() const { return steps.from(2 * tokens); }

  [[nodiscard]] TEGULA_DEVICE Weights from(unsigned token) const { return {steps.from(token % tokens)}; }

  /// Writes two chunks' entries.
  template <class T>
  TEGULA_DEVICE void write(const StepReader::Steps<float>& own) const {
    constexpr int run = StepReader::run;
    using Run = tile::Vector<float, run>;
    Run intake;
    Run decay;
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) {
      intake[i] = own.steps[i] * power_of_two(own.total - own.sums[i]);
      decay[i] = power_of_two(own.sums[i]);
    }
    if constexpr (splits_intakes<T>) intake = std::bit_cast<Run>(SplitFactor<T>::of(intake[0], intake[1]));
    const int first = tile::lane_index() * run;
    tile::store_shared(decays().at(first), decay);
    tile::store_shared(steps.at(first), own.steps);
    tile::store_shared(sums().at(first), own.sums);
    tile::store_shared(intakes().at(first), intake);
  }
};

}  // namespace tegula::ssd::portable
