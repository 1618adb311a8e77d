// Vectors of channels from weights and states, in which a channel's few values lie together.
#pragma once

#include "conv/walk.h"
#include "cpu/channels.h"

namespace tegula::conv::inline TEGULA_CPU_LEVEL {

using cpu::Floats;
using cpu::lanes;
using cpu::Line;

using AnyChannels = cpu::Channels<cpu::Known::nothing>;
using VectorTaps = Taps<AnyChannels>;

/// Element i of the result is element `Source{}(i)` of four vectors, laid one after the other.
template <class Source>
[[gnu::always_inline]] inline Floats pick(const Floats (&from)[4], Source /*source*/) {
  constexpr auto within_two = [](int i) { return Source{}(i) % (2 * lanes); };
  return cpu::shuffle(cpu::shuffle(from[0], from[1], within_two), cpu::shuffle(from[2], from[3], within_two),
                      [](int i) { return Source{}(i) < 2 * lanes ? i : i + lanes; });
}

/// A dense tensor of [channel, Size], as a vector of channels for each of its columns.
template <int Size>
struct Columns {
  Floats column[4] = {};

  Columns() = default;

  [[gnu::always_inline]] Columns(const Line& line, int channel) {
    Floats rows[4] = {};
#pragma GCC unroll 4
    for (int k = 0; k < Size; ++k) rows[k] = line.load(channel * Size + k * lanes);
    [&]<int... K>(std::integer_sequence<int, K...>) {
      ((column[K] = pick(rows, Across<K>{})), ...);
    }(std::make_integer_sequence<int, Size>());
  }

  [[gnu::always_inline]] void store(const Line& line, int channel) const {
    [&]<int... K>(std::integer_sequence<int, K...>) {
      (line.store(channel * Size + K * lanes, pick(column, Back<K>{})), ...);
    }(std::make_integer_sequence<int, Size>());
  }

 private:
  template <int K>
  struct Across {
    constexpr int operator()(int i) const { return i * Size + K; }
  };
  template <int K>
  struct Back {
    constexpr int operator()(int i) const { return (K * lanes + i) % Size * lanes + (K * lanes + i) / Size; }
  };
};

template <class Channels>
[[gnu::noinline]] Taps<Channels> load_taps(const Filter& p, Channels at) {
  if (p.width != most_width || p.weight.strides[1] != 1 || p.weight.strides[0] != most_width) {
    return Taps<Channels>::gather(p, at);
  }
  const Columns<most_width> weight(Line(p.weight, (at.end - at.first) * most_width, at.first), 0);
  return {{weight.column[0], weight.column[1], weight.column[2], weight.column[3]}, at.parameter(p.bias)};
}

}  // namespace tegula::conv::inline TEGULA_CPU_LEVEL
