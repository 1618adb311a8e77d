// A block of query rows attends to a range of keys. Scores are [key, row], so a softmax over keys runs down the lanes
// of a vector and needs no reduction across them.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "mla/cpu_scores.h"

namespace tegula::mla::inline TEGULA_CPU_LEVEL {

constexpr int block_rows = 128;

inline int most_rows(const Problem& problem) {
  return static_cast<int>(std::min<int64_t>(int64_t{problem.request_queries()} * problem.group(), block_rows));
}

/// Rows of one request that share a KV head. A request's rows count its queries, and within each the group's heads.
struct Rows {
  Request request;
  int kv_head;
  int group;
  int first;
  int count;

  /// Counted within the request.
  [[nodiscard]] int query(int row) const { return (first + row) / group; }
  [[nodiscard]] int head(int row) const { return kv_head * group + (first + row) % group; }

  [[nodiscard]] int64_t offset(const View<4>& view, int row) const {
    return view.offset(request.index, request.first_query + query(row), head(row));
  }
};

/// The attention of some rows to some of their keys.
struct Partial {
  Softmax* softmax;    ///< [row]
  Matrix<float> sums;  ///< [row, column]: values times weights, in the order of `KeyMatrix`.

  Partial(Arena& arena, const Problem& problem)
      : softmax(arena.take<Softmax>(block_rows)), sums(arena, most_rows(problem), padded_value_width(problem)) {}
};

struct Piece {
  Rows rows;
  int first_key;
  int end_key;
  const Partial* partial;  ///< Null if the piece has all its rows' keys, so that its result need not be kept.
};

/// One thread's scratch memory, and the steps that use it.
template <class Word>
class Attention {
 public:
  Attention(Arena& arena, const Problem& problem)
      : p_(problem),
        keys_(arena, problem),
        queries_(arena, problem, most_rows(problem)),
        scores_(arena, block_keys, most_rows(problem)),
        weights_(arena, words_for<Word>(block_keys), most_rows(problem)),
        own_(arena, problem) {}

  /// Takes pieces until `claim(false)` gives none. `claim(true)` asks for one a block early, to prefetch its first
  /// keys. `finish(rows, partial)` gets the results that are not kept.
  template <class Claim, class Finish>
  void attend(Claim claim, Finish finish) {
    const auto start_next = [&](bool is_early) {
      const Piece* piece = claim(is_early);
      if (piece != nullptr) keys_.start(piece->rows.request, piece->rows.kv_head, piece->first_key, piece->end_key);
      return piece;
    };
    keys_.clear();
    for (const Piece* next = start_next(false); next != nullptr;) {
      const Piece* piece = next;
      load_queries(piece->rows);
      const Partial& partial = piece->partial != nullptr ? *piece->partial : own_;
      std::fill_n(partial.softmax, block_rows, Softmax{});
      for (int first = piece->first_key; next == piece;) {
        const int keys = keys_.next();
        if (!keys_.has_next()) next = start_next(true);
        keys > 0 ? add_block(*piece, partial, first, keys) : partial.sums.clear();
        first += keys;
      }
      if (piece->partial == nullptr) finish(piece->rows, own_);
      if (next == nullptr) next = start_next(false);
    }
  }

 private:
  void add_block(const Piece& piece, const Partial& partial, int first, int keys) {
    const int panels = cpu::panels_for(piece.rows.count);
    queries_.score(scores_, keys_, keys);
    mask(piece.rows, first, keys);
    for (int panel = 0; panel < panels; ++panel) weigh(panel, keys, partial.softmax);
    for (int group = 0; group < keys_.groups(); ++group) {
      add_values(piece.rows.count, keys, group, partial.sums, first == piece.first_key);
    }
  }

  // A thread often takes several pieces of the same rows in turn.
  void load_queries(const Rows& rows) {
    const std::array name{rows.request.index, rows.request.first_query, rows.kv_head, rows.first};
    if (std::exchange(loaded_, name) == name) return;
    queries_.load(rows.count, [&](const View<4>& view, int row) { return rows.offset(view, row); });
  }

  // Only dense calls have masks, and they leave no key out.
  void mask(const Rows& rows, int first, int keys) const {
    for (int key = std::max(p_.unmasked_keys(rows.request) - first, 0); key < keys; ++key) {
      for (int row = 0; row < rows.count; ++row) {
        if (!p_.sees(rows.request, rows.query(row), first + key)) scores_(key, row / lanes)[row % lanes] = -infinity;
      }
    }
  }

  // Turns one panel of scores into weights, and finds the factors for what its rows have summed so far.
  [[gnu::noinline]] void weigh(int panel, int keys, Softmax* softmax) {
    Floats* scores = &scores_(0, panel);
    Floats top = cpu::broadcast(-infinity);
    for (int key = 0; key < keys; ++key) top = cpu::max(top, scores[key]);

    // A vector that is indexed by a variable would live in memory throughout its loop.
    using Lanes = std::array<float, lanes>;
    auto bases = std::bit_cast<Lanes>(top);
    for (int lane = 0, row = panel * lanes; lane < lanes; ++lane, ++row) {
      factors_[row] = softmax[row].raise(bases[lane]);
      bases[lane] = softmax[row].base;
    }

    const auto base = std::bit_cast<Floats>(bases);
    Floats total{};
    for (int key = 0; key < keys; ++key) total += scores[key] = cpu::power_of_two(scores[key] - base);
    const auto totals = std::bit_cast<Lanes>(total);
    for (int lane = 0; lane < lanes; ++lane) softmax[panel * lanes + lane].sum += totals[lane];
  }

  void add_values(int rows, int keys, int group, Matrix<float> sums, bool is_first) {
    cpu::fill_down(weights_.first_panels(cpu::panels_for(rows)), keys,
                   [scores = scores_, scales = keys_.scales(group)](int key, int panel) {
                     return scales[key] * scores(key, panel);
                   });
    const int panels = keys_.group_words() * cpu::values_in<Word> / lanes;
    const auto add = [sums, is_first, weights = cpu::Transposed(weights_), values = keys_.latent(),
                      depth = words_for<Word>(keys), prefetcher = keys_.prefetcher(),
                      factors = &factors_[0]](auto& tile) {
      tile.for_each([&](int row, int panel, Floats /*sum*/) { __builtin_prefetch(&sums(row, panel)); });
      tile.add(weights, values, 0, depth, prefetcher);
      if (!is_first) tile.for_each([&](int row, int panel, Floats& sum) { sum += factors[row] * sums(row, panel); });
      tile.for_each([&](int row, int panel, Floats sum) { sums(row, panel) = sum; });
    };

    // The last few rows take tiles that are half as high and twice as wide.
    constexpr int low_rows = cpu::tile_rows / 2;
    const bool ends_low = (rows - 1) % cpu::tile_rows < low_rows && panels % (2 * cpu::wide_panels) == 0;
    const int high = ends_low ? rows / cpu::tile_rows * cpu::tile_rows : rows;
    cpu::for_each_tile_of<cpu::wide_panels>(0, high, group * panels, (group + 1) * panels, add);
    if (ends_low)
      cpu::for_each_tile_of<2 * cpu::wide_panels, low_rows>(high, rows, group * panels, (group + 1) * panels, add);
  }

  const Problem& p_;
  std::array<int, 4> loaded_ = {-1};  ///< Names the rows in `queries_`.

  Keys<Word> keys_;
  Queries<Word> queries_;
  Matrix<float> scores_;  ///< [key, row], and then their weights.
  Matrix<Word> weights_;  ///< [key, row]: those times one group's scales.
  Partial own_;
  float factors_[block_rows] = {};
};

}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL
