// What dt, and the magnitudes of B and C, make of a head's tokens.
#pragma once

#include "tegula/tile/floats.h"

#include "ssd/general/groups.h"
#include "ssd/strands/steps.h"

namespace tegula::ssd::general {

/// Rings in shared memory, with an entry for each token. c is the running sum of log2 decays from the chunk's start. It
/// is kept as two floats, since differences of it must stay exact after a few harsh tokens have made it large.
struct Weights {
  enum Line : uint8_t {
    high,  ///< Of c, as is the next.
    low,
    decay,   ///< 2^c
    source,  ///< The step, times B's magnitude.
    intake,  ///< That, times 2^(the last c - c).
    c_magnitude,
    lines
  };

  static constexpr int tokens = 4 * chunk;
  static constexpr int bytes = lines * tokens * sizeof(float);

  tile::SharedArray<float> first;

  [[nodiscard]] TEGULA_DEVICE Weights from(unsigned token) const { return {first.from(token % tokens)}; }
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> line(Line which) const { return first.from(which * tokens); }

  /// A square's worth of a line, as a `PerRow` or a `PerColumn`.
  template <class Vector = tile::PerColumn<square>>
  [[nodiscard]] TEGULA_DEVICE Vector read(Line which, int token) const {
    Vector values;
    load(values, line(which).from(token));
    return values;
  }
};

/// One warp's work on the weights of a head, two chunks at a time, in the run of tokens [begin, end).
class Weigher {
 public:
  TEGULA_DEVICE Weigher(const Problem& problem, const GroupTerms& groups, const Place& place, int head, int begin,
                        int end)
      : p_(problem),
        magnitudes_(groups.magnitudes + GroupTerms::first_token(problem, place.row, place.group)),
        dt_start_(problem.dt.offset(place.row, 0, head)),
        a_(problem.A.load_bits(head)),
        bias_(problem.dt_bias ? problem.dt_bias.load_bits(head) : 0),
        next_(begin),
        end_(end) {
    load();
  }

  TEGULA_DEVICE void write(Weights target) {
    const auto own = steps_.read<double, chunk>(p_, p_.A.widen(a_), p_.dt_bias.widen(bias_), end_ - next_);
    tile::Vector<float, run> lines[Weights::lines];
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) {
      const auto high = static_cast<float>(own.sums[i]);
      lines[Weights::high][i] = high;
      lines[Weights::low][i] = static_cast<float>(own.sums[i] - high);
      lines[Weights::decay][i] = power_of_two(high);
      lines[Weights::source][i] = own.steps[i] * loaded_[i][0];
      lines[Weights::intake][i] = lines[Weights::source][i] * power_of_two(static_cast<float>(own.total - own.sums[i]));
      lines[Weights::c_magnitude][i] = loaded_[i][1];
    }
    TEGULA_UNROLL
    for (int line = 0; line < Weights::lines; ++line) {
      tile::store_floats(target.line(static_cast<Weights::Line>(line)).at(tile::lane_index() * run), lines[line]);
    }
    next_ += StepReader::tokens;
    load();
  }

 private:
  static constexpr int run = StepReader::run;

  TEGULA_DEVICE void load() {
    steps_.load(p_.dt, dt_start_, next_, end_);
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) loaded_[i] = tile::load_global(magnitudes_ + StepReader::token(i, next_, end_));
  }

  const Problem& p_;
  const GroupTerms::Magnitudes* magnitudes_;
  int64_t dt_start_;
  uint32_t a_;  ///< As it was loaded, like the bias.
  uint32_t bias_;
  int next_;
  int end_;
  StepReader steps_;
  GroupTerms::Magnitudes loaded_[run];
};

}  // namespace tegula::ssd::general
