// What the convolution's kernels receive, and where sequences start and end. Shapes and types have been checked; the
// contents of index tensors have not.
#pragma once

#include "runtime/partial_sums.h"
#include "ssd/problem.h"

namespace tegula::conv {

using ssd::no_slot;
using ssd::Pool;

constexpr int most_width = 4;
constexpr int most_history = most_width - 1;

/// Tokens of one row.
struct Sequence {
  int row;
  int begin;
  int end;
  int slot;     ///< Of its initial state.
  bool is_gap;  ///< `cu_seqlens` leaves these tokens out.
};

/// `batch` and `length` may be 0.
struct Filter {
  int batch;
  int length;
  int channels;
  int width;
  bool silu;
  View<3> x;  ///< [row, token, channel], as is `out`. The two have one type.
  View<3> out;
  View<2> weight;
  View<1> bias;

  /// One output before its activation. `input(k)` is the input that weight k multiplies.
  template <class Input>
  [[nodiscard]] TEGULA_HOST_DEVICE float sum(int channel, Input input) const {
    float total = bias ? bias.load(channel) : 0.0F;
    TEGULA_UNROLL
    for (int k = 0; k < most_width; ++k) {
      if (k < width) total += weight.load(channel, k) * input(k);
    }
    return total;
  }
};

struct Problem : Filter {
  View<1> cu_seqlens;
  int sequences = 0;  ///< One less than the length of `cu_seqlens`.
  View<2> seq_idx;
  Pool initial;  ///< Of [slot, channel, width - 1], as is `final`.
  Pool final;

  [[nodiscard]] TEGULA_HOST_DEVICE int tokens() const { return batch * length; }

  /// The sequence that has a token. Labels are searched only as far back as the filter reaches, and up to `limit`.
  [[nodiscard]] TEGULA_HOST_DEVICE Sequence around(int row, int token, int limit) const {
    if (cu_seqlens) return packed(count_starts(token) - 1);
    if (!seq_idx) return {row, 0, length, initial.slot_of(row), false};
    const int64_t label = seq_idx.load_integer(row, token);
    int begin = token;
    while (begin > 0 && begin > token - most_history && seq_idx.load_integer(row, begin - 1) == label) --begin;
    int end = token + 1;
    while (end < length && end < limit && seq_idx.load_integer(row, end) == label) ++end;
    const int64_t unslotted = begin == 0 ? row : -1;
    return {row, begin, end, initial.slot_of(initial.slots ? label : unslotted), false};
  }

  /// Sequence `index` of `cu_seqlens`. Those before the first and after the last are gaps.
  [[nodiscard]] TEGULA_HOST_DEVICE Sequence packed(int index) const {
    const int begin = index < 0 ? 0 : start(index);
    const int end = index >= sequences ? length : start(index + 1);
    return {0, begin, end < begin ? begin : end, initial.slot_of(index), index < 0 || index >= sequences};
  }

  /// The input at a token of a sequence, or at most `most_history` before it.
  [[nodiscard]] TEGULA_HOST_DEVICE float input(const Sequence& sequence, int token, int channel) const {
    if (token >= sequence.begin) return x.load(sequence.row, token, channel);
    const int place = token - sequence.begin + width - 1;
    return sequence.slot == no_slot || place < 0 ? 0.0F : initial.states.load(sequence.slot, channel, place);
  }

 private:
  [[nodiscard]] TEGULA_HOST_DEVICE int start(int index) const {
    const int64_t token = cu_seqlens.load_integer(index);
    return token < 0 ? 0 : token > length ? length : static_cast<int>(token);
  }

  // Whatever the starts hold, the token lies between the two that this ends on.
  [[nodiscard]] TEGULA_HOST_DEVICE int count_starts(int token) const {
    int low = 0;
    int high = sequences + 1;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (start(middle) <= token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

/// `out` is the output's gradient, and there is no `final`.
struct BackwardProblem : Problem {
  View<3> dx;
  View<2> dweight;
  View<1> dbias;
  View<3> dinitial;  ///< [entry, channel, width - 1], as is `dfinal`.
  View<3> dfinal;

  [[nodiscard]] PartialSums sums(int parts, std::byte* workspace = nullptr) const {
    return {reinterpret_cast<float*>(workspace), parts, width, channels, dweight, dbias};
  }
};

struct StepProblem : Filter {
  Pool pool;  ///< Of [slot, channel, size].
  int size;
  View<1> positions;

  /// Whether a token's channels lie together in a state.
  [[nodiscard]] TEGULA_HOST_DEVICE bool has_state_by_token() const { return pool.states.strides[1] == 1; }

  /// The step that models take: a full filter, on a short state that is shifted, and is dense one way or the other.
  [[nodiscard]] bool is_usual() const {
    const bool by_channel = pool.states.strides[1] == size && pool.states.strides[2] == 1;
    return length > 0 && width == most_width && size <= most_width && !positions &&
           (by_channel || has_state_by_token());
  }
};

extern const Kernel<Problem> forward_gpu;
extern const Kernel<BackwardProblem> backward_gpu;
extern const Kernel<StepProblem> step_gpu;

}  // namespace tegula::conv
