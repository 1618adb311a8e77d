// B and C as terms in the workspace. Every head of a group reads them, so they are split once, before the scan.
#pragma once

#include "tegula/math/divider.h"
#include "tegula/math/half.h"

#include "ssd/general/exact.h"
#include "ssd/problem.h"

namespace tegula::ssd::general {

/// Tokens count on through rows and groups: [row][group][token].
struct GroupTerms {
  bf16* terms;  ///< [token][B or C][term][state]

  static size_t bytes(const Problem& p, int size) {
    return size_t{2} * p.batch * p.groups * p.length * exact_terms * size * sizeof(bf16);
  }

  TEGULA_DEVICE static int64_t first_token(const Problem& p, int row, int group) {
    return (int64_t{row} * p.groups + group) * p.length;
  }
};

/// A team of 32 lanes takes B and C of some tokens, and a lane pairs of their columns.
template <int Size>
struct SplitGroups {
  static constexpr int threads = 256;
  static constexpr int team = 32;
  static constexpr int pairs = Size / (2 * team);
  static constexpr int team_tokens = 4 / pairs;
  static constexpr int block_tokens = threads / team * team_tokens;

  Problem p;
  GroupTerms target;
  Divider by_groups{p.groups};
  Divider by_row_blocks{std::max(ceil_div(p.length, block_tokens), 1)};

  [[nodiscard]] int64_t blocks() const { return int64_t{p.batch} * p.groups * ceil_div(p.length, block_tokens); }

  TEGULA_DEVICE void operator()() const {
    const auto [row_block, group] = by_groups.divide(tile::block_index());
    const auto [row, block] = by_row_blocks.divide(row_block);
    const int first = block * block_tokens + tile::thread_index() / team * team_tokens;
    tile::wait_for_previous_grid();
    tile::allow_next_grid();

    Values values[team_tokens][2];
    const auto load_as = [&]<class Bits>(Bits /*type*/, int row, int group) {
      TEGULA_UNROLL
      for (int i = 0; i < team_tokens; ++i) {
        values[i][0] = load<Bits>(p.B, row, smaller(first + i, p.length - 1), group);
        values[i][1] = load<Bits>(p.C, row, smaller(first + i, p.length - 1), group);
      }
    };
    p.B.dtype == DType::f32 ? load_as(uint32_t{}, row, group) : load_as(uint16_t{}, row, group);
    TEGULA_UNROLL
    for (int i = 0; i < team_tokens; ++i) {
      const int64_t token = GroupTerms::first_token(p, row, group) + first + i;
      if (first + i >= p.length) break;
      split(values[i][0], 2 * token);
      split(values[i][1], 2 * token + 1);
    }
  }

 private:
  struct Values {
    uint32_t bits[2 * pairs];
  };

  TEGULA_DEVICE static int column(int i) { return (i / 2 * team + tile::lane_index() % team) * 2 + i % 2; }

  template <class Bits>
  [[nodiscard]] TEGULA_DEVICE Values load(const View<4>& view, int row, int token, int group) const {
    Values values;
    TEGULA_UNROLL
    for (int i = 0; i < 2 * pairs; ++i) {
      values.bits[i] = column(i) < p.state ? tile::load_global(view.at<Bits>(row, token, group, column(i))) : 0;
    }
    return values;
  }

  TEGULA_DEVICE void split(const Values& values, int64_t line) const {
    TEGULA_UNROLL
    for (int i = 0; i < 2 * pairs; i += 2) {
      FloatPair rest{p.B.widen(values.bits[i]), p.B.widen(values.bits[i + 1])};
      TEGULA_UNROLL
      for (int term = 0; term < exact_terms; ++term) {
        const uint32_t word = pack<bf16>(rest.first, rest.second);
        tile::store_global(reinterpret_cast<uint32_t*>(target.terms + (line * exact_terms + term) * Size + column(i)),
                           word);
        rest = {rest.first - unpack<bf16>(word).first, rest.second - unpack<bf16>(word).second};
      }
    }
  }
};

}  // namespace tegula::ssd::general
