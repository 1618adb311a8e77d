// A block of query rows attends to a range of keys. Scores are [key, row], so a softmax over keys runs down the lanes
// of a vector and needs no reduction across them.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "mla/cpu_keys.h"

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

  template <class T>
  [[nodiscard]] T* at(const View<4>& view, int row) const {
    return view.at<T>(request.index, request.first_query + query(row), head(row));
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
        latent_words_(words_for<Word>(padded_value_width(problem))),
        rope_words_(words_for<Word>(problem.rope_width)),
        keys_(arena, problem),
        query_rows_(arena, most_rows(problem), latent_words_ + rope_words_),
        queries_(arena, latent_words_ + rope_words_, most_rows(problem)),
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
    score(keys, panels);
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
    query_rows_.clear();
    const auto load_as = [&]<class T>() {
      for (int row = 0; row < rows.count; ++row) {
        const auto load = [&](const View<4>& view, int first_word, int width) {
          const auto* codes = reinterpret_cast<const std::byte*>(rows.at<T>(view, row));
          cpu::decode<Word, T>(&query_rows_(row, first_word / lanes), codes, width, query_rows_.stride());
        };
        load(p_.q_latent, 0, p_.value_width);
        if (p_.rope_width > 0) load(p_.q_rope, latent_words_, p_.rope_width);
      }
    };
    p_.fp8_queries() ? load_as.template operator()<e4m3>() : with_half_type(p_.q_latent.dtype, load_as);
    cpu::transpose(queries_, query_rows_, rows.count);
  }

  void score(int keys, int panels) {
    cpu::for_each_tile(keys, panels,
                       [&source = keys_, queries = queries_, scores = scores_, scale = p_.score_scale(),
                        groups = keys_.groups(), words = keys_.group_words(), rope_words = rope_words_](auto& tile) {
                         // The last group goes on with the RoPE columns, which have no scale.
                         for (int group = 0; group < groups; ++group) {
                           tile.add(source.latent(), queries, group * words, (group + 1) * words, source.prefetcher());
                           tile.for_each([&, scales = source.scales(group)](int key, int panel, Floats& sum) {
                             sum = group == 0 ? scales[key] * sum : scales[key] * sum + scores(key, panel);
                             if (group + 1 < groups) scores(key, panel) = std::exchange(sum, Floats{});
                           });
                         }
                         tile.add(source.rope(), queries.from_row(groups * words), 0, rope_words, source.prefetcher());
                         tile.for_each([&](int key, int panel, Floats sum) { scores(key, panel) = scale * sum; });
                       });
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
  void weigh(int panel, int keys, Softmax* softmax) {
    Floats* scores = &scores_(0, panel);
    Floats top = cpu::broadcast(-infinity);
    for (int key = 0; key < keys; ++key) top = cpu::max(top, scores[key]);

    Floats base{};
    for (int lane = 0, row = panel * lanes; lane < lanes; ++lane, ++row) {
      factors_[row] = softmax[row].raise(top[lane]);
      base[lane] = softmax[row].base;
    }

    Floats total{};
    for (int key = 0; key < keys; ++key) total += scores[key] = cpu::power_of_two(scores[key] - base);
    for (int lane = 0; lane < lanes; ++lane) softmax[panel * lanes + lane].sum += total[lane];
  }

  void add_values(int rows, int keys, int group, Matrix<float> sums, bool is_first) {
    cpu::fill_down(weights_.first_panels(cpu::panels_for(rows)), keys,
                   [scores = scores_, scales = keys_.scales(group)](int key, int panel) {
                     return scales[key] * scores(key, panel);
                   });
    const int panels = keys_.group_words() * cpu::values_in<Word> / lanes;
    cpu::for_each_tile_of<cpu::wide_panels>(
        rows, group * panels, (group + 1) * panels,
        [sums, is_first, weights = cpu::Transposed(weights_), values = keys_.latent(), depth = words_for<Word>(keys),
         prefetcher = keys_.prefetcher(), factors = &factors_[0]](auto& tile) {
          tile.for_each([&](int row, int panel, Floats /*sum*/) { __builtin_prefetch(&sums(row, panel)); });
          tile.add(weights, values, 0, depth, prefetcher);
          if (!is_first)
            tile.for_each([&](int row, int panel, Floats& sum) { sum += factors[row] * sums(row, panel); });
          tile.for_each([&](int row, int panel, Floats sum) { sums(row, panel) = sum; });
        });
  }

  const Problem& p_;
  int latent_words_;
  int rope_words_;
  std::array<int, 4> loaded_ = {-1};  ///< Names the rows in `queries_`.

  Keys<Word> keys_;
  Matrix<Word> query_rows_;  ///< [row, column]
  Matrix<Word> queries_;     ///< [column, row]
  Matrix<float> scores_;     ///< [key, row], and then their weights.
  Matrix<Word> weights_;     ///< [key, row]: those times one group's scales.
  Partial own_;
  float factors_[block_rows] = {};
};

}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL
