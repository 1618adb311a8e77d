// Sixteen query rows in one warp of the portable kernel: their slice of the queries and of the weighted sums.
#pragma once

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

  template <class Visit>
  TEGULA_DEVICE void for_each_sum(Visit visit) {
    TEGULA_UNROLL
    for (auto& block : sums) for_each(block, [&](Row row, Column, float& sum) { visit(row, sum); });
  }

  TEGULA_DEVICE void clear() {
    for_each_sum([](Row, float& sum) { sum = 0; });
  }

  TEGULA_DEVICE void take_queries(Slice<T> slice) {
    sync_warp();
    TEGULA_UNROLL
    for (int block = 0; block < value_blocks; ++block) load(queries[block], slice.latent(), 0, block * block_columns);
    load(queries[value_blocks], slice.rope());
    sync_warp();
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

}  // namespace tegula::mla::gpu
