// The convolution's main loops, for any device. A few channels walk along a range of tokens with the filter's window in
// registers, so each input is loaded once. Sequences are cut apart outside the inner loops.
#pragma once

#include "conv/problem.h"

namespace tegula::conv {

/// Tokens whose loads are in flight while as many others are worked on.
constexpr int depth = 4;

/// Neighbouring tokens, counted over all rows.
struct Part {
  int begin;
  int end;

  /// One of `count` even parts of all the tokens.
  TEGULA_DEVICE static Part of(const Problem& p, int index, int count) {
    const int size = (p.tokens() - 1) / count + 1;
    return {index * size, p.tokens() - index * size < size ? p.tokens() : (index + 1) * size};
  }
};

/// Calls `visit(sequence, first, last)` for each sequence's share of a part, and `fill(row, first, last)` for each
/// gap's.
template <class Fill, class Visit>
TEGULA_DEVICE void for_each_stretch(const Problem& p, Part part, Fill fill, Visit visit) {
  TEGULA_NO_UNROLL
  for (int position = part.begin; position < part.end;) {
    const int row = position / p.length;
    const int first = position - row * p.length;
    const int limit = part.end - row * p.length;
    const Sequence sequence = p.around(row, first, limit + most_history);
    const int last = sequence.end < limit ? sequence.end : limit;
    if (sequence.is_gap) {
      fill(row, first, last);
    } else {
      visit(sequence, first, last);
    }
    position += last - first;
  }
}

/// The last few values of something, oldest first.
template <class Values>
struct History {
  Values values[most_history] = {};

  TEGULA_DEVICE void push(const Values& newest) {
    TEGULA_UNROLL
    for (int k = 0; k + 1 < most_history; ++k) values[k] = values[k + 1];
    values[most_history - 1] = newest;
  }
};

/// Calls `use(token, fetch(token))` in order, and fetches ahead. `use` is also called for up to `depth - 1` tokens past
/// `last`. From `readable` on, it gets zeros.
template <class Fetch, class Use>
TEGULA_DEVICE void stream_tokens(int first, int readable, int last, Fetch fetch, Use use) {
  using Raw = decltype(fetch(0));
#ifdef TEGULA_CPU_LEVEL  // A CPU runs ahead by itself.
  for (int token = first; token < last; ++token) use(token, token < readable ? fetch(token) : Raw{});
#else
  Raw next[depth];
  const auto fetch_from = [&](int token) {
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) {
      next[i] = Raw{};
      if (token + i < readable) next[i] = fetch(token + i);
    }
  };
  fetch_from(first);
  TEGULA_NO_UNROLL
  for (int token = first; token < last; token += depth) {
    Raw current[depth];
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) current[i] = next[i];
    fetch_from(token + depth);
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) use(token + i, current[i]);
  }
#endif
}

/// The filter of some channels. A narrower one has zeros for its oldest taps.
template <class Channels>
struct Taps {
  using Values = Channels::Values;

  Values weights[most_width] = {};
  Values bias = {};

  TEGULA_DEVICE static Taps gather(const Filter& p, Channels at) {
    Taps taps;
    TEGULA_UNROLL
    for (int k = 0; k < most_width; ++k) {
      const int tap = k - (most_width - p.width);
      if (tap >= 0) taps.weights[k] = at.gather(p.weight, p.weight.offset(0, tap), p.weight.strides[0]);
    }
    if (p.bias) taps.bias = at.gather(p.bias, 0, p.bias.strides[0]);
    return taps;
  }

  /// The output before its activation.
  [[nodiscard]] TEGULA_DEVICE Values sum(const History<Values>& inputs, const Values& x) const {
    Values total = bias;
    TEGULA_UNROLL
    for (int k = 0; k < most_history; ++k) total = total + weights[k] * inputs.values[k];
    return total + weights[most_history] * x;
  }

  [[nodiscard]] TEGULA_DEVICE Values output(const History<Values>& inputs, const Values& x, bool silu) const {
    Values out = sum(inputs, x);
    if (silu) out = out * Channels::sigmoid(out);
    return out;
  }

  /// The gradient of `sum`.
  [[nodiscard]] TEGULA_DEVICE Values dsum(const History<Values>& inputs, const Values& x, Values dout,
                                          bool silu) const {
    if (silu) {
      const Values total = sum(inputs, x);
      const Values sigmoid = Channels::sigmoid(total);
      const Values out = total * sigmoid;
      dout = dout * (sigmoid + (out - out * sigmoid));
    }
    return dout;
  }

  /// The gradient of the input that goes with the oldest of four sums.
  [[nodiscard]] TEGULA_DEVICE Values dx(const History<Values>& dsums, const Values& newest) const {
    Values total = weights[0] * newest;
    TEGULA_UNROLL
    for (int k = 1; k < most_width; ++k) total = total + weights[k] * dsums.values[most_history - k];
    return total;
  }
};

/// Adds a token's terms to the gradients of the weights, and then the bias.
template <class Values>
TEGULA_DEVICE void add_terms(Values (&totals)[most_width + 1], const History<Values>& inputs, const Values& x,
                             const Values& dsum) {
  TEGULA_UNROLL
  for (int k = 0; k < most_history; ++k) totals[k] = totals[k] + dsum * inputs.values[k];
  totals[most_history] = totals[most_history] + dsum * x;
  totals[most_width] = totals[most_width] + dsum;
}

template <class Channels>
TEGULA_DEVICE void store_totals(const PartialSums& sums, int part, Channels at,
                                const typename Channels::Values (&totals)[most_width + 1]) {
  TEGULA_UNROLL
  for (int k = 0; k <= most_width; ++k) {
    const int line = k - (most_width - sums.taps);
    if (line >= 0 && line < sums.lines()) at.store_floats(sums.line(part, line), totals[k]);
  }
}

template <class Channels>
class Walk {
 public:
  using Values = Channels::Values;

  TEGULA_DEVICE Walk(const Taps<Channels>& taps, Channels at) : at_(at), taps_(taps) {}
  TEGULA_DEVICE Walk(const Problem& p, Channels at) : Walk(Taps<Channels>::gather(p, at), at) {}

  TEGULA_DEVICE void forward(const Problem& p, Part part) const {
    for_each_stretch(p, part, clear(p.out), [&](const Sequence& sequence, int first, int last) {
      History<Values> inputs = history(p, sequence, first);
      const auto fetch = [&](int token) { return at_.fetch(p.x, sequence.row, token); };
      stream_tokens(first, last, last, fetch, [&](int token, const Channels::Raw& raw) {
        const Values x = Channels::widen(raw);
        const Values out = taps_.output(inputs, x, p.silu);
        if (token < last) at_.store(p.out, out, sequence.row, token);
        inputs.push(x);
      });
    });
  }

  TEGULA_DEVICE void backward(const BackwardProblem& p, int part, const PartialSums& sums) const {
    Values totals[most_width + 1] = {};
    backward(p, Part::of(p, part, sums.parts), totals);
    store_totals(sums, part, at_, totals);
  }

  TEGULA_DEVICE void backward(const BackwardProblem& p, Part part, Values (&totals)[most_width + 1]) const {
    for_each_stretch(p, part, clear(p.dx), [&](const Sequence& sequence, int first, int last) {
      differentiate(p, sequence, first, last, totals);
    });
  }

 private:
  struct Pair {
    Channels::Raw x;
    Channels::Raw dout;
  };

  // What a gap gets.
  [[nodiscard]] TEGULA_DEVICE auto clear(const View<3>& written) const {
    return [this, &written](int row, int first, int last) {
      TEGULA_NO_UNROLL
      for (int token = first; token < last; ++token) at_.store(written, Values{}, row, token);
    };
  }

  [[nodiscard]] TEGULA_DEVICE History<Values> history(const Problem& p, const Sequence& sequence, int first) const {
    History<Values> inputs;
    TEGULA_UNROLL
    for (int k = 0; k < most_history; ++k) {
      const int token = first - most_history + k;
      const int place = token - sequence.begin + p.width - 1;
      if (token >= sequence.begin) {
        inputs.values[k] = Channels::widen(at_.fetch(p.x, sequence.row, token));
      } else if (sequence.slot != no_slot && place >= 0) {
        const View<4>& states = p.initial.states;
        inputs.values[k] = at_.gather(states, states.offset(sequence.slot, 0, place), states.strides[1]);
      }
    }
    return inputs;
  }

  // An input's gradient needs those of the next three sums, so the walk goes that far past `last`, and dx trails it.
  TEGULA_DEVICE void differentiate(const BackwardProblem& p, const Sequence& sequence, int first, int last,
                                   Values (&totals)[most_width + 1]) const {
    const int stop = last + most_history;
    const int readable = sequence.end < stop ? sequence.end : stop;
    History<Values> inputs = history(p, sequence, first);
    History<Values> dsums;
    const auto fetch = [&](int token) {
      return Pair{at_.fetch(p.x, sequence.row, token), at_.fetch(p.out, sequence.row, token)};
    };
    stream_tokens(first, readable, stop, fetch, [&](int token, const Pair& raw) {
      const Values x = Channels::widen(raw.x);
      const Values dsum = taps_.dsum(inputs, x, Channels::widen(raw.dout), p.silu);
      if (token < last) add_terms(totals, inputs, x, dsum);
      const Values dx = taps_.dx(dsums, dsum);
      if (token >= first + most_history && token < stop) at_.store(p.dx, dx, sequence.row, token - most_history);
      inputs.push(x);
      dsums.push(dsum);
    });
  }

  Channels at_;
  Taps<Channels> taps_;
};

}  // namespace tegula::conv
