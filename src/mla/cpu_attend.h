// A block of query rows attends to a range of keys. Scores are [key, row], so a softmax over keys runs down the lanes
// of a vector and needs no reduction across them.
#pragma once

#include <algorithm>

#include "cpu/multiply.h"
#include "mla/problem.h"

namespace tegula::mla::inline TEGULA_CPU_LEVEL {

using cpu::Arena;
using cpu::Floats;
using cpu::lanes;
using cpu::Line;
using cpu::Matrix;

constexpr int block_rows = 128;
constexpr int block_keys = 64;

inline int most_rows(const Problem& problem) {
  return static_cast<int>(std::min<int64_t>(int64_t{problem.queries} * problem.group(), block_rows));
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

  [[nodiscard]] Line line(const View<4>& view, int width, int row) const {
    return {view, width, request.index, request.first_query + query(row), head(row)};
  }
};

/// The attention of some rows to some of their keys.
struct Partial {
  Softmax* softmax;    ///< [row]
  Matrix<float> sums;  ///< [row, column]: values times weights.

  Partial(Arena& arena, const Problem& problem)
      : softmax(arena.take<Softmax>(block_rows)), sums(arena, most_rows(problem), problem.value_width) {}
};

/// One thread's scratch memory, and the steps that use it.
template <class Word>
class Attention {
 public:
  Attention(Arena& arena, const Problem& problem)
      : p_(problem),
        latent_panels_(cpu::panels_for(cpu::words_for<Word>(problem.value_width))),
        depth_((latent_panels_ + cpu::panels_for(cpu::words_for<Word>(problem.rope_width))) * lanes),
        query_rows_(arena, most_rows(problem), depth_),
        queries_(arena, depth_, most_rows(problem)),
        keys_(arena, block_keys, depth_),
        values_(paired ? Matrix<Word>(arena, block_keys / 2, 2 * latent_panels_ * lanes) : keys_),
        scores_(arena, block_keys, most_rows(problem)),
        weights_(arena, cpu::words_for<Word>(block_keys), most_rows(problem)) {}

  void attend(const Rows& rows, int first_key, int end_key, const Partial& partial) {
    for (int row = 0; row < rows.count; ++row) {
      load_row(query_rows_, row, rows.line(p_.q_latent, p_.value_width, row), rows.line(p_.q_rope, p_.rope_width, row));
    }
    cpu::transpose(queries_, query_rows_);
    std::fill_n(partial.softmax, block_rows, Softmax{});
    partial.sums.clear();

    const int panels = cpu::panels_for(rows.count);
    for (int first = first_key; first < end_key; first += block_keys) {
      const int keys = std::min(block_keys, end_key - first);
      load_keys(rows, first, keys, std::min(block_keys, end_key - first - keys));
      cpu::multiply(keys_, queries_, {keys, panels, depth_, &prefetcher_},
                    [scores = scores_, scale = p_.log2_scale](int key, int panel, Floats sum) {
                      scores(key, panel) = scale * sum;
                    });
      mask(rows, first, keys);
      for (int panel = 0; panel < panels; ++panel) weigh(panel, keys, partial.softmax);
      cpu::multiply(cpu::Transposed(weights_), values_,
                    {rows.count, partial.sums.panels, cpu::words_for<Word>(keys), &prefetcher_},
                    [sums = partial.sums, factors = factors_](int row, int panel, Floats sum) {
                      sums(row, panel) = factors[row] * sums(row, panel) + sum;
                    });
    }
  }

 private:
  static constexpr bool paired = cpu::values_in<Word> == 2;

  // Each part is padded with zeros to whole vectors.
  [[gnu::always_inline]] void load_row(Matrix<Word> matrix, int row, Line latent, Line rope) const {
    matrix.load_row(row, latent, 0, latent_panels_);
    matrix.load_row(row, rope, latent_panels_, matrix.panels);
  }

  // Calls `visit(key - first, latent, rope)`.
  template <class Visit>
  void for_each_key(const Rows& rows, int first, int keys, Visit visit) const {
    for (int key = 0; key < keys;) {
      const int page = p_.page_of(rows.request, first + key);
      for (int token = (first + key) % p_.pages.size; token < p_.pages.size && key < keys; ++token, ++key) {
        visit(key, Line(p_.latent, p_.value_width, page, token, rows.kv_head),
              Line(p_.rope, p_.rope_width, page, token, rows.kv_head));
      }
    }
  }

  void load_keys(const Rows& rows, int first, int keys, int upcoming_keys) {
    for_each_key(rows, first, keys, [&](int key, Line latent, Line rope) {
      load_row(keys_, key, latent, rope);
      if constexpr (paired) {
        if (key % 2 == 1 || key == keys - 1) cpu::pair_rows(values_, keys_, key / 2 * 2, key % 2 == 1);
      }
    });
    prefetcher_.clear();
    for_each_key(rows, first + keys, upcoming_keys, [&](int /*key*/, Line latent, Line rope) {
      prefetcher_.add(latent);
      prefetcher_.add(rope);
    });
  }

  void mask(const Rows& rows, int first, int keys) const {
    for (int key = std::max(p_.unmasked_keys(rows.request) - first, 0); key < keys; ++key) {
      for (int row = 0; row < rows.count; ++row) {
        if (!p_.sees(rows.request, rows.query(row), first + key)) scores_(key, row / lanes)[row % lanes] = -infinity;
      }
    }
  }

  // Turns one panel of scores into weights, and finds the factors for what its rows have summed so far.
  void weigh(int panel, int keys, Softmax* softmax) {
    const Floats* scores = &scores_(0, panel);
    Floats top = cpu::broadcast(-infinity);
    for (int key = 0; key < keys; ++key) top = cpu::max(top, scores[key]);

    Floats base{};
    for (int lane = 0, row = panel * lanes; lane < lanes; ++lane, ++row) {
      factors_[row] = softmax[row].raise(top[lane]);
      base[lane] = softmax[row].base;
    }

    Floats total{};
    const auto weight = [&](int key) {
      const Floats value = key < keys ? cpu::power_of_two(scores[key] - base) : Floats{};
      total += value;
      return value;
    };
    for (int k = 0; k < cpu::words_for<Word>(keys); ++k) weights_(k, panel) = cpu::word_of_rows<Word>(k, weight);
    for (int lane = 0; lane < lanes; ++lane) softmax[panel * lanes + lane].sum += total[lane];
  }

  const Problem& p_;
  int latent_panels_;
  int depth_;  ///< Words in a row of queries or keys.

  Matrix<Word> query_rows_;  ///< [row, column]
  Matrix<Word> queries_;     ///< [column, row]
  Matrix<Word> keys_;        ///< [key, column]
  Matrix<Word> values_;      ///< The same values, but pairs run along keys.
  Matrix<float> scores_;     ///< [key, row]
  Matrix<Word> weights_;     ///< [key, row]
  float factors_[block_rows] = {};
  cpu::Prefetcher prefetcher_;
};

}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL
