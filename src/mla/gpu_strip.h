// Sixteen query rows in one warp of the portable kernel: their slice of the queries and of the weighted sums, and their
// softmax, of which every warp keeps the same copy.
#pragma once

#include "tegula/tile/halves.h"

#include "mla/gpu_layout.h"

namespace tegula::mla::gpu {

constexpr int block_columns = 16;

using Scores = Accumulator<strip_rows, step_keys>;
using RowValues = PerRow<strip_rows>;

template <class T>
struct Strip {
  using Block = Operand<T, strip_rows, block_columns>;
  static constexpr int key_blocks = slice_columns / block_columns;
  static constexpr int value_blocks = latent_columns / block_columns;

  Block queries[key_blocks];
  Accumulator<strip_rows, block_columns> sums[value_blocks];
  Softmax softmax[Scores::Rows::slots];  ///< A lane's sum covers only its own keys.

  template <class Visit>
  TEGULA_DEVICE void for_each_sum(Visit visit) {
    TEGULA_UNROLL
    for (auto& block : sums) for_each(block, [&](Row row, Column, float& sum) { visit(row, sum); });
  }

  TEGULA_DEVICE void clear() {
    for_each_sum([](Row, float& sum) { sum = 0; });
    TEGULA_UNROLL
    for (Softmax& row : softmax) row = Softmax();
  }

  TEGULA_DEVICE static Block query_block(Slice<T> slice, int block) {
    Block loaded;
    if (block < value_blocks) {
      load(loaded, slice.latent(), 0, block * block_columns);
    } else {
      load(loaded, slice.rope());
    }
    return loaded;
  }

  TEGULA_DEVICE void take_queries(Slice<T> slice) {
    sync_warp();
    TEGULA_UNROLL
    for (int block = 0; block < key_blocks; ++block) queries[block] = query_block(slice, block);
    sync_warp();
  }

  /// Turns base-2 scores into weights, after `make_room`.
  [[nodiscard]] TEGULA_DEVICE Block weigh(Scores& scores) {
    for_each(scores, [&](Row row, Column, float& score) { score = softmax[row.slot].add(score); });
    Block weights;
    convert(weights, scores);
    return weights;
  }

  /// Rounds the sums, each times its row's factor, into a slice.
  template <Half Stored>
  TEGULA_DEVICE void store_sums(Slice<Stored> slice, const RowValues& factors) const {
    TEGULA_UNROLL
    for (int block = 0; block < value_blocks; ++block) {
      Operand<Stored, strip_rows, block_columns> rounded;
      generate(rounded, [&](Row row, Column column) { return sums[block](row, column) * factors[row]; });
      store(slice.latent(), rounded, 0, block * block_columns);
    }
  }
};

/// Raises the strips' bases for their scores. With some slack they seldom move, and lanes need not compare scores.
template <class T, int Strips>
TEGULA_DEVICE void make_room(Strip<T> (&strips)[Strips], Scores (&scores)[Strips], float slack) {
  RowValues tops[Strips];
  float excess = 0;
  TEGULA_UNROLL
  for (int i = 0; i < Strips; ++i) {
    fill(tops[i], -infinity);
    for_each(scores[i], [&](Row row, Column, float score) { tops[i][row] = fmaxf(tops[i][row], score); });
    for_each(tops[i],
             [&](Row row, float top) { excess = fmaxf(excess, top - (strips[i].softmax[row.slot].base + slack)); });
  }
  if (ballot(excess > 0) == 0) return;
  TEGULA_UNROLL
  for (int i = 0; i < Strips; ++i) {
    RowValues& factors = tops[i];
    reduce_copies(factors, Max{});
    for_each(factors, [&](Row row, float& value) { value = strips[i].softmax[row.slot].raise(value, slack); });
    strips[i].for_each_sum([&](Row row, float& sum) { sum *= factors[row]; });
  }
}

/// Adds a slice's share of each strip's scores.
template <class T, int Strips>
TEGULA_DEVICE void add_scores(Scores (&scores)[Strips], const Strip<T> (&strips)[Strips], Slice<T> keys) {
  TEGULA_UNROLL
  for (int block = 0; block < Strip<T>::key_blocks; ++block) {
    typename Strip<T>::Block factor;
    if (block < Strip<T>::value_blocks) {
      load_right(factor, keys.latent(), 0, block * block_columns);
    } else {
      load_right(factor, keys.rope());
    }
    TEGULA_UNROLL
    for (int strip = 0; strip < Strips; ++strip) mma(scores[strip], strips[strip].queries[block], factor);
  }
}

template <class T, int Strips>
TEGULA_DEVICE void add_values(Strip<T> (&strips)[Strips], const typename Strip<T>::Block (&weights)[Strips],
                              Slice<T> keys) {
  TEGULA_UNROLL
  for (int block = 0; block < Strip<T>::value_blocks; ++block) {
    typename Strip<T>::Block factor;
    load_right(factor, transposed(keys.latent()), block * block_columns, 0);
    TEGULA_UNROLL
    for (int strip = 0; strip < Strips; ++strip) mma(strips[strip].sums[block], weights[strip], factor);
  }
}

/// The same two products, straight from e4m3 codes. Latent columns are in the order of `load_halves` in the queries,
/// and in that of `load_transposed_halves` in the sums. A second strip's queries are read from `second`.
template <class T, int Strips>
TEGULA_DEVICE void add_scores(Scores (&scores)[Strips], const Strip<T> (&strips)[Strips], RawSlice keys,
                              Slice<T> second) {
  typename Strip<T>::Block halves[2];
  const auto multiply = [&](int block) {
    mma(scores[0], strips[0].queries[block], halves[block % 2]);
    if constexpr (Strips == 2) mma(scores[1], Strip<T>::query_block(second, block), halves[block % 2]);
  };
  TEGULA_UNROLL
  for (int block = 0; block < Strip<T>::value_blocks; ++block) {
    if (block % 2 == 0) load_halves<e4m3>(halves, keys.code_pairs(), block * block_columns / 2);
    multiply(block);
  }
  load_converted(halves[0], SharedTile<e4m3, step_keys, RawSlice::Rope::columns>{keys.rope().base});
  multiply(Strip<T>::value_blocks);
}

template <class T, int Strips>
TEGULA_DEVICE void add_values(Strip<T> (&strips)[Strips], const typename Strip<T>::Block (&weights)[Strips],
                              RawSlice keys) {
  typename Strip<T>::Block halves[2];
  TEGULA_UNROLL
  for (int block = 0; block < Strip<T>::value_blocks; ++block) {
    if (block % 2 == 0) load_transposed_halves<e4m3>(halves, keys.code_pairs(), block * block_columns / 2);
    TEGULA_UNROLL
    for (int strip = 0; strip < Strips; ++strip) mma(strips[strip].sums[block], weights[strip], halves[block % 2]);
  }
}

/// The keys of a step that a query does not see, as bits.
TEGULA_DEVICE uint32_t hidden_keys(const Problem& problem, const Request& request, int query, int first_key) {
  uint32_t hidden = ~0U << within(problem.key_limit(request, query) - first_key, 0, step_keys);
  TEGULA_NO_UNROLL
  for (int key = 0; problem.mask && key < step_keys; ++key) {
    if (!problem.sees(request, query, first_key + key)) hidden |= 1U << key;
  }
  return hidden;
}

/// Masks the scores of the strip whose first row is `top`. `absent` has a bit for each key without an address: a
/// sparse call ignores it, and in a dense one it poisons every row, unless it lies past the request's end.
TEGULA_DEVICE void mask(Scores& scores, const Problem& problem, const Piece& piece, int top, int first_key,
                        uint32_t absent) {
  uint32_t hidden[Scores::Rows::slots];
  TEGULA_UNROLL
  for (int slot = 0; slot < Scores::Rows::slots; ++slot) {
    const int row = piece.first_row + smaller(top + Scores::Rows::at(slot), piece.rows - 1);
    hidden[slot] =
        problem.sparse ? absent : hidden_keys(problem, piece.request, problem.by_group.quotient(row), first_key);
  }
  const uint32_t poisoned =
      problem.sparse ? 0 : absent & ~(~0U << smaller(piece.request.length - first_key, step_keys));
  for_each(scores, [&](Row row, Column key, float& score) {
    score = poisoned != 0 ? not_a_number : (hidden[row.slot] >> key & 1) != 0 ? -infinity : score;
  });
}

}  // namespace tegula::mla::gpu
