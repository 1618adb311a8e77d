// Cuts a row into runs: stretches of one sequence with no state to read or write inside them. Every scan kernel walks
// its tokens this way, so what `cu_seqlens`, `seq_idx`, slots and save positions mean is written only here. Whatever
// those tensors hold, runs tile their window and slots lie in their pools.
#pragma once

#include <algorithm>

#include "ssd/problem.h"

namespace tegula::ssd {

/// A run is empty for an empty sequence, and for a save position that repeats.
struct Run {
  int begin;
  int end;
  bool opens;        ///< A sequence starts here, from the state in `initial_slot`, or from zeros if there is none.
  int initial_slot;  ///< The other two get the state after the run.
  int final_slot;
  int saved_slot;
  bool outlasts;  ///< The sequence goes on past the window.
};

/// `search(begin, end, test)` gives the first index in [begin, end) that passes the test, or `end`.
struct SerialSearch {
  template <class Test>
  TEGULA_HOST_DEVICE int operator()(int begin, int end, Test test) const {
    while (begin < end && !test(begin)) ++begin;
    return begin;
  }
};

/// The runs of tokens [from, to) of one row. Windows that tile a row give each of its runs once, cut at their edges.
template <class Search = SerialSearch>
class Runs {
 public:
  TEGULA_HOST_DEVICE Runs(const Problem& problem, int row, int from, int to)
      : problem_(problem), row_(row), to_(to), token_(from) {
    if (problem.cu_seqlens) [[unlikely]] {
      // Tokens before the first start, and after the last end, are sequences -1 and `sequences`, which have no states.
      const auto reaches = [&](int i) { return start_of(i) >= from || start_of(i + 1) > from; };
      sequence_ = Search{}(start_of(0) > from ? -1 : 0, problem.sequences, reaches);
      opens_ = start_of(sequence_) >= from;
    } else {
      opens_ = from == 0 || (problem.seq_idx && label(from) != label(from - 1));
    }
    find_sequence_end();
    find_save(0, from);
  }

  [[nodiscard]] TEGULA_HOST_DEVICE bool done() const { return done_; }

  TEGULA_HOST_DEVICE Run next() {
    const int end = std::min(std::min(sequence_end_, to_), save_end_);
    Run run{token_, end, opens_, opens_ ? slot_in(problem_.initial, token_ == 0) : no_slot, no_slot, no_slot};
    run.outlasts = sequence_end_ > to_;
    token_ = end;
    opens_ = false;

    if (save_end_ == end) [[unlikely]] {
      run.saved_slot = problem_.saved.slot_of(save_);
      find_save(save_ + 1, end - 1);
      if (save_end_ == end) return run;
    }
    done_ = end == to_;
    if (sequence_end_ == end) {
      run.final_slot = slot_in(problem_.final, end == problem_.length);
      opens_ = true;
      ++sequence_;
      // Empty sequences at the very end of the row belong to its last window.
      if (end == problem_.length && sequence_ < problem_.sequences) done_ = false;
      if (!done_) find_sequence_end();
    }
    return run;
  }

 private:
  [[nodiscard]] TEGULA_HOST_DEVICE int start_of(int sequence) const {
    if (sequence < 0) return 0;
    if (sequence > problem_.sequences) return problem_.length;
    return static_cast<int>(std::clamp<int64_t>(problem_.cu_seqlens.load_integer(sequence), 0, problem_.length));
  }

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t label(int token) const { return problem_.seq_idx.load_integer(row_, token); }

  [[nodiscard]] TEGULA_HOST_DEVICE int slot_in(const Pool& pool, bool at_edge_of_row) const {
    if (problem_.cu_seqlens) return sequence_ < problem_.sequences ? pool.slot_of(sequence_) : no_slot;
    if (problem_.seq_idx && pool.slots) return pool.slot_of(label_);
    return at_edge_of_row ? pool.slot_of(row_) : no_slot;
  }

  // Any end past the window will do for a sequence that goes on.
  TEGULA_HOST_DEVICE void find_sequence_end() {
    if (problem_.cu_seqlens) [[unlikely]] {
      sequence_end_ = std::max(token_, start_of(sequence_ + 1));
    } else if (problem_.seq_idx) [[unlikely]] {
      label_ = label(token_);
      const int last = std::min(to_ + 1, problem_.length);
      sequence_end_ = Search{}(token_ + 1, last, [&](int token) { return label(token) != label_; });
    } else {
      sequence_end_ = problem_.length;
    }
  }

  // Finds the first save, from entry `first` on, of a token at or after `token`.
  TEGULA_HOST_DEVICE void find_save(int first, int token) {
    const int64_t row_start = int64_t{row_} * problem_.length;
    const auto position = [&](int i) { return problem_.save_positions.load_integer(i); };
    save_ = Search{}(first, problem_.saves, [&](int i) { return position(i) >= row_start + token; });
    const int64_t saved_token = save_ < problem_.saves ? position(save_) - row_start : to_;
    save_end_ = static_cast<int>(std::min<int64_t>(saved_token, to_)) + 1;
  }

  const Problem& problem_;
  int row_;
  int to_;
  int token_;
  bool opens_;
  bool done_ = false;
  int sequence_ = 0;
  int sequence_end_ = 0;
  int64_t label_ = -1;
  int save_ = 0;
  int save_end_ = 0;
};

}  // namespace tegula::ssd
