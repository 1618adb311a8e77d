// The work on states, one channel at a time, for any device. Each job has `items()`, and `run(item, channel)` calls
// that are independent of each other.
#pragma once

#include "tegula/math/exponential.h"

#include "conv/problem.h"

namespace tegula::conv {

/// The sequence that ends an entry: a sequence of `cu_seqlens`, or else a row.
TEGULA_HOST_DEVICE Sequence last_of(const Problem& p, int entry) {
  return p.cu_seqlens ? p.packed(entry) : p.around(entry, p.length - 1, p.length);
}

/// Runs after the outputs are written, since the two pools may be one.
struct FinalStates {
  Problem p;

  /// Then any token may end a sequence, and few do.
  [[nodiscard]] TEGULA_HOST_DEVICE bool is_sparse() const { return p.seq_idx && p.final.slots; }
  [[nodiscard]] int items() const { return is_sparse() ? p.tokens() : p.final.entries; }

  [[nodiscard]] TEGULA_HOST_DEVICE bool has_work(int item) const {
    if (!is_sparse()) return true;
    const int row = item / p.length;
    const int token = item % p.length;
    return token + 1 == p.length || p.seq_idx.load_integer(row, token) != p.seq_idx.load_integer(row, token + 1);
  }

  TEGULA_HOST_DEVICE void run(int item, int channel) const {
    if (is_sparse()) {
      const int row = item / p.length;
      const int token = item % p.length;
      write(p.around(row, token, 0), p.final.slot_of(p.seq_idx.load_integer(row, token)), channel);
    } else {
      write(last_of(p, item), p.final.slot_of(item), channel);
    }
  }

 private:
  // A state that is shifted in place is read ahead of where it is written.
  TEGULA_HOST_DEVICE void write(const Sequence& sequence, int slot, int channel) const {
    if (slot == no_slot) return;
    TEGULA_NO_UNROLL
    for (int place = 0; place < p.width - 1; ++place) {
      p.final.states.store(p.input(sequence, sequence.end - (p.width - 1) + place, channel), slot, channel, place);
    }
  }
};

/// Writes the initial states' gradient, and adds the final states' to dx, which must have been written.
struct StateGradients {
  BackwardProblem p;

  [[nodiscard]] static bool is_sparse() { return false; }
  [[nodiscard]] TEGULA_HOST_DEVICE static bool has_work(int /*item*/) { return true; }

  [[nodiscard]] int items() const {
    if (!p.dinitial && !p.dfinal) return 0;
    return p.cu_seqlens ? p.sequences : p.batch;
  }

  TEGULA_HOST_DEVICE void run(int entry, int channel) const {
    const Sequence last = last_of(p, entry);
    const Sequence first = p.cu_seqlens ? p.packed(entry) : p.around(entry, 0, most_history);
    TEGULA_NO_UNROLL
    for (int place = 0; place < p.width - 1; ++place) {
      if (const int token = last.end - (p.width - 1) + place; p.dfinal && token >= last.begin) {
        const float sum = p.dx.load(last.row, token, channel) + p.dfinal.load(entry, channel, place);
        p.dx.store(sum, last.row, token, channel);
      }
      if (!p.dinitial) continue;

      // What a short sequence does not push out of its initial state stays in the final one.
      const int kept_at = place - (last.end - last.begin);
      const float kept = p.dfinal && last.slot != no_slot && kept_at >= 0 ? p.dfinal.load(entry, channel, kept_at) : 0;
      p.dinitial.store(kept + through_outputs(first, channel, place), entry, channel, place);
    }
  }

 private:
  [[nodiscard]] TEGULA_HOST_DEVICE float through_outputs(const Sequence& sequence, int channel, int place) const {
    float total = 0;
    TEGULA_NO_UNROLL
    for (int token = sequence.begin; token <= sequence.begin + place && token < sequence.end; ++token) {
      const float sum = p.sum(channel, [&](int k) { return p.input(sequence, token - (p.width - 1) + k, channel); });
      const float slope = p.silu ? sigmoid(sum) + (silu(sum) - silu(sum) * sigmoid(sum)) : 1.0F;
      const float weight = p.weight.load(channel, place - (token - sequence.begin));
      total += weight * slope * p.out.load(sequence.row, token, channel);
    }
    return total;
  }
};

/// The decoding step.
struct Step {
  StepProblem p;

  [[nodiscard]] static bool is_sparse() { return false; }
  [[nodiscard]] TEGULA_HOST_DEVICE static bool has_work(int /*item*/) { return true; }
  [[nodiscard]] int items() const { return p.length == 0 ? 0 : p.batch; }

  TEGULA_HOST_DEVICE void run(int row, int channel) const {
    const int slot = p.pool.slot_of(row);
    if (slot == no_slot) {
      for (int token = 0; token < p.length; ++token) p.out.store(0, row, token, channel);
      return;
    }
    const View<4>& states = p.pool.states;
    const int oldest = oldest_place(row);
    const auto place_of = [&](int token) { return wrapped(oldest + p.size + token); };  // -1 is the state's newest.

    // Entry k is for the token k before the current one. Everything is loaded before anything is widened, so that a
    // GPU thread waits for memory once.
    uint32_t weight_bits[most_width] = {};
    uint32_t input_bits[most_width] = {p.x.load_bits(row, 0, channel)};
    const uint32_t bias_bits = p.bias ? p.bias.load_bits(channel) : 0;
    for_each_tap([&](int k) {
      weight_bits[k] = p.weight.load_bits(channel, p.width - 1 - k);
      if (k > 0) input_bits[k] = states.load_bits(slot, channel, place_of(-k));
    });
    float inputs[most_width] = {};
    for_each_tap([&](int k) { inputs[k] = k > 0 ? states.widen(input_bits[k]) : p.x.widen(input_bits[k]); });

    TEGULA_NO_UNROLL
    for (int token = 0; token < p.length; ++token) {
      if (token > 0) {
        for_each_tap([&](int k) { inputs[k] = k > 0 ? inputs[k - 1] : p.x.load(row, token, channel); });
      }
      float sum = p.bias.widen(bias_bits);
      for_each_tap([&](int k) { sum += p.weight.widen(weight_bits[k]) * inputs[k]; });
      p.out.store(p.silu ? silu(sum) : sum, row, token, channel);
    }

    // A ring keeps its old tokens where they are; any other state shifts them. The latest are still in `inputs`.
    const int first = p.positions && p.length < p.size ? 0 : p.length - p.size;
    const auto keep = [&](int token, float value) {
      states.store(value, slot, channel, p.positions ? (oldest + token) % p.size : token - first);
    };
    TEGULA_NO_UNROLL
    for (int token = first; token < p.length - p.width; ++token) {
      keep(token, token >= 0 ? p.x.load(row, token, channel) : states.load(slot, channel, place_of(token)));
    }
    for_each_tap([&](int k) {
      if (p.length - 1 - k >= first) keep(p.length - 1 - k, inputs[k]);
    });
  }

 private:
  // From the oldest token's to the current one's.
  template <class Visit>
  TEGULA_HOST_DEVICE void for_each_tap(Visit visit) const {
    TEGULA_UNROLL
    for (int k = most_width - 1; k >= 0; --k) {
      if (k < p.width) visit(k);
    }
  }

  [[nodiscard]] TEGULA_HOST_DEVICE int wrapped(int place) const { return place < p.size ? place : place - p.size; }

  [[nodiscard]] TEGULA_HOST_DEVICE int oldest_place(int row) const {
    return p.positions ? wrapped(static_cast<int>(p.positions.load_integer(row) % p.size) + p.size) : 0;
  }
};

}  // namespace tegula::conv
