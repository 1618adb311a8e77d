// Direct reading: a warp copies its slice of e4m3 keys, and converts the codes in registers for each product. Latent
// columns are then in the two orders of `widen_halves`: one in the queries, and the transposed one in the sums.
#pragma once

#include "tegula/tile/halves.h"

#include "mla/gpu_slices.h"
#include "mla/gpu_strip.h"

namespace tegula::mla::gpu {

/// A warp's slice of a step's values, loaded transposed.
struct ValueCodes {
  Strip<f16>::Block pairs[Strip<f16>::value_blocks / 2];
};

template <int Strips>
TEGULA_DEVICE void add_values(Strip<f16> (&strips)[Strips], const Strip<f16>::Block (&weights)[Strips],
                              const ValueCodes& codes) {
  Strip<f16>::Block halves[2];
  TEGULA_UNROLL
  for (int block = 0; block < Strip<f16>::value_blocks; ++block) {
    if (block % 2 == 0) widen_halves<e4m3, true>(halves, codes.pairs[block / 2]);
    TEGULA_UNROLL
    for (int strip = 0; strip < Strips; ++strip) mma(strips[strip].sums[block], weights[strip], halves[block % 2]);
  }
}

/// Stages are named by their offsets from the first.
template <int Strips>
class DirectKeys {
  using Block = Strip<f16>::Block;
  static constexpr int value_blocks = Strip<f16>::value_blocks;

 public:
  TEGULA_DEVICE DirectKeys(RawSlice first, Slice<f16> spare, const Problem& problem, int warp)
      : codes_(
            Gather<warp_size, RawSlice::Codes>(first.codes(), warp * latent_columns, problem.value_width, lane_index())
                .kept()),
        rope_(Gather<warp_size, RawSlice::Rope>(first.rope(), warp * rope_columns,
                                                smaller((warp + 1) * rope_columns, problem.rope_width), lane_index())
                  .kept()),
        keys_(first.code_pairs()),
        values_(transposed(first.code_pairs())),
        rope_codes_(kept(first.rope().at(Scores::Rows::at(0), Scores::Columns::at(0)))),
        parking_(kept(SharedArray<Block>{spare.base}.at(lane_index()))) {}

  /// `keys` has their addresses.
  TEGULA_DEVICE void copy(int stage, Shared keys) const {
    codes_.start(rows_at<std::byte>(keys), stage);
    rope_.start(rows_at<std::byte>(keys + offsetof(KeyAddress, rest)), stage);
  }

  /// A second strip's queries have no registers. The spare slice holds them, each lane's by themselves.
  TEGULA_DEVICE void park_queries(const Strip<f16> (&strips)[Strips]) const {
    TEGULA_UNROLL
    for (int block = 0; Strips == 2 && block < Strip<f16>::key_blocks; ++block) {
      store_shared(parking(block), strips[Strips - 1].queries[block]);
    }
  }

  TEGULA_DEVICE void add_scores(Scores (&scores)[Strips], const Strip<f16> (&strips)[Strips], int stage) const {
    const auto multiply = [&](int block, const Block& keys) {
      mma(scores[0], strips[0].queries[block], keys);
      if constexpr (Strips == 2) {
        mma(scores[1], load_shared<Block>(parking(block)), keys);
      }
    };
    Block pairs;
    Block halves[2];
    TEGULA_UNROLL
    for (int block = 0; block < value_blocks; block += 2) {
      (keys_ + stage).load(pairs, 0, block / 2 * block_columns);
      widen_halves<e4m3, false>(halves, pairs);
      multiply(block, halves[0]);
      multiply(block + 1, halves[1]);
    }
    Block::for_each<2>([&](Row key, Column column) {
      const Shared codes =
          rope_codes_ + stage + RawSlice::Rope::offset(Lanes::row(0, key.slot), Lanes::column(0, column.slot));
      pairs.values[0][Block::index(key, column) / 2] = widen<f16, e4m3>(load_shared<uint16_t>(codes));
    });
    multiply(value_blocks, pairs);
  }

  [[nodiscard]] TEGULA_DEVICE ValueCodes load_values(int stage) const {
    ValueCodes codes;
    TEGULA_UNROLL
    for (int i = 0; i < value_blocks / 2; ++i) (values_ + stage).load(codes.pairs[i], i * block_columns, 0);
    return codes;
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Shared parking(int block) const {
    return SharedArray<Block>{parking_}.at(block * warp_size);
  }

  Gather<warp_size, RawSlice::Codes> codes_;
  Gather<warp_size, RawSlice::Rope> rope_;
  KeptTile<RawSlice::CodePairs, Factor::right> keys_;
  KeptTile<Transposed<RawSlice::CodePairs>> values_;
  Shared rope_codes_;
  Shared parking_;
};

}  // namespace tegula::mla::gpu
