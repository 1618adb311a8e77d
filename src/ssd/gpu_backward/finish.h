// Adds up, in a fixed order, what units, slabs and pieces have left in the workspace.
#pragma once

#include "runtime/partial_sums.h"
#include "ssd/gpu_backward/prepare.h"
#include "ssd/gpu_backward/tiles.h"

namespace tegula::ssd::general_backward {

/// Adds the squares of a group's units to those of its first, four floats in each thread. With few chunks,
/// `FinishGroups` would have too few loads in flight for that.
struct SumUnits {
  static constexpr int threads = 256;
  static constexpr int run = 4;
  static constexpr int square_blocks = side * side / (threads * run);

  Work w;

  static int64_t blocks(const Work& w) {
    return int64_t{w.p.batch} * w.p.groups * w.chunks * w.squares() * square_blocks;
  }

  TEGULA_DEVICE void operator()() const {
    using Run = tile::Vector<float, run>;
    constexpr int depth = 8;
    const int unit_blocks = w.chunks * w.squares() * square_blocks;
    const int block = tile::block_index() % unit_blocks;
    const int token = (block % square_blocks * threads + tile::thread_index()) * run / side;
    if (block / (w.squares() * square_blocks) * side + token >= w.p.length) return;
    Run* first = reinterpret_cast<Run*>(w.square_of(tile::block_index() / unit_blocks * w.group_units, 0, {})) +
                 int64_t{block} * threads + tile::thread_index();
    Run total{};
    TEGULA_NO_UNROLL
    for (int unit = 0; unit < w.group_units; unit += depth) {
      Run parts[depth] = {};
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (unit + i < w.group_units) parts[i] = tile::load_global(first + int64_t{unit + i} * unit_blocks * threads);
      }
      TEGULA_UNROLL
      for (int i = 0; i < depth * run; ++i) total[i % run] += parts[i / run][i % run];
    }
    tile::store_global(first, total);
  }
};

/// A block takes one piece of dB or dC in a chunk of a group, and adds dG C or dG^T B to the units' sums.
template <int Count>
struct FinishGroups {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = Count == 1 ? 4 : 3;
  static constexpr int shared_bytes = 2 * Stage<Count>::Tile::bytes;

  Work w;
  TokenGradient dB;
  TokenGradient dC;
  int units;  ///< Of a group, that are still to be added up.

  static int64_t blocks(const Work& w) { return int64_t{w.p.batch} * w.p.groups * w.chunks * 2 * w.pieces; }

  TEGULA_DEVICE void operator()() const {
    const int square = tile::block_index() % (2 * w.pieces);
    const int group_chunk = tile::block_index() / (2 * w.pieces);
    const Unit first = w.unit(group_chunk / w.chunks * w.group_units);
    const bool is_B = square < w.pieces;
    const int column = (is_B ? square : square - w.pieces) * side;
    const Planes<bf16> other = is_B ? w.C : w.B;
    const TokenGradient target = is_B ? dB : dC;
    const SharedTerms<Count, side> mixer{tile::shared_memory()};
    const SharedTerms<Count, side> values{mixer.base + mixer.bytes};

    w.for_each_segment(first.row, group_chunk % w.chunks, [&](const Segment& segment) {
      tile::sync_block();
      Stage<Count>::start_load(values, other.from(first.row, segment.begin, first.group, column).first(segment.count));
      tile::commit_copies();
      Terms<Count, side, side, warps> dscores;
      generate(dscores, total(first.index, 2 * w.pieces, segment));
      mixer.write(dscores);
      Square sums = total(first.index, square, segment);
      tile::wait_copies();
      tile::sync_block();
      if (!is_B) dscores = mixer.template read<side, side, warps, true>(0, 0);
      multiply_add(sums, dscores, values.template read<side, side, 1, true>(0, 0));
      tile::sync_block();
      write_gradient<Count>(target, sums, target.view.offset(first.row, segment.begin, first.group, column), column,
                            segment.count, mixer.base);
    });
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Square total(int first_unit, int square, const Segment& segment) const {
    Square sums{};
    TEGULA_NO_UNROLL
    for (int unit = first_unit; unit < first_unit + units; ++unit) {
      add_sums(sums, w.square_of(unit, square, segment), segment.count);
    }
    return sums;
  }
};

/// Writes ddt, and each chunk's part of the gradients that have one value a head.
struct FinishSteps {
  static constexpr int threads = HeadChunk::threads;
  static constexpr int blocks_per_multiprocessor = 5;

  Work w;
  PartialSums rates;  ///< dA and ddt_bias.
  PartialSums skips;  ///< dD, if `lines()` is 1 and D has no value by channel.

  TEGULA_DEVICE void operator()() const {
    const HeadChunk own = HeadChunk::of_this_warp(w);
    if (own.head >= w.p.heads) return;
    Totals totals;
    w.for_each_segment(own.row, own.chunk, [&](const Segment& segment) { take(own, segment, totals); });

    const auto write = [&](const PartialSums& sums, int line, float value) {
      value = tile::reduce_lanes(value, tile::Sum{});
      if (tile::lane_index() == 0) sums.line(own.row * w.chunks + own.chunk, line)[own.head] = value;
    };
    write(rates, 0, totals.dA);
    if (w.p.dt_bias) write(rates, 1, totals.dbias);
    if (w.p.D && !w.p.D_by_channel) write(skips, 0, totals.dD);
  }

 private:
  struct Totals {
    float dA = 0;
    float dbias = 0;
    float dD = 0;
  };

  struct Token {
    uint32_t dt_bits = 0;
    float dstep = 0;
    float skip = 0;
    float before = 0;
    float after = 0;
  };

  // Lanes past the segment's end read its last token, so that no branch keeps loads from being in flight together.
  TEGULA_DEVICE void read(Token (&tokens)[HeadChunk::turns], const HeadChunk& own, const Segment& segment) const {
    const auto for_each_token = [&](auto visit) {
      TEGULA_UNROLL
      for (int turn = 0; turn < HeadChunk::turns; ++turn)
        visit(tokens[turn], smaller(HeadChunk::token(turn), segment.count - 1));
    };
    for_each_token(
        [&](Token& token, int i) { token.dt_bits = w.p.dt.load_bits(own.row, segment.begin + i, own.head); });
    TEGULA_NO_UNROLL
    for (int slab = 0; slab < w.slabs; ++slab) {
      const float* lines = w.sums_of(own.row, own.head, slab, segment);
      for_each_token([&](Token& token, int i) {
        token.dstep += lines[SumLine::step * side + i];
        token.skip += lines[SumLine::skip * side + i];
        token.before += lines[SumLine::before * side + i];
        token.after += lines[SumLine::after * side + i];
      });
      TEGULA_NO_UNROLL
      for (int piece = 1; piece < w.pieces; ++piece) {
        for_each_token([&](Token& token, int i) { token.after += lines[(SumLine::after + piece) * side + i]; });
      }
    }
  }

  TEGULA_DEVICE void take(const HeadChunk& own, const Segment& segment, Totals& totals) const {
    Token tokens[HeadChunk::turns];
    read(tokens, own, segment);
    const float a = w.p.A.load(own.head);
    const float bias = own.bias(w.p);
    double sum = 0;
    TEGULA_UNROLL
    for (int turn = 0; turn < HeadChunk::turns; ++turn) {
      if (HeadChunk::token(turn) < segment.count) sum += tokens[turn].after;
    }
    sum = tile::reduce_lanes(sum, tile::Sum{});
    TEGULA_UNROLL
    for (int turn = 0; turn < HeadChunk::turns; ++turn) {
      const Token& token = tokens[turn];
      const double change = double{token.before} - token.after;
      const double through_this = sum + tile::prefix_sum(change);
      sum = tile::shuffle(through_this, tile::warp_size - 1);
      if (HeadChunk::token(turn) >= segment.count) continue;

      // Every term has this token's decay as a factor. Where that is zero, the sum is only rounding, which a large step
      // or A would magnify.
      const float biased_dt = w.p.dt.widen(token.dt_bits) + bias;
      const float step = w.p.step_rule(biased_dt);
      const float dlog =
          power_of_two(log2_decay(step, a)) < 0x1p-120F ? 0.0F : static_cast<float>(through_this - change);
      const float ddt = (token.dstep + a * dlog) * w.p.step_slope(biased_dt);
      w.p.ddt.store(ddt, own.row, segment.begin + HeadChunk::token(turn), own.head);
      totals.dA += step * dlog;
      totals.dbias += ddt;
      totals.dD += token.skip;
    }
  }
};

/// dD, if D has a value for each channel. A thread takes one channel through a part of the tokens.
struct SkipsByChannel {
  static constexpr int threads = 256;

  BackwardProblem p;
  PartialSums sums;

  [[nodiscard]] TEGULA_HOST_DEVICE int columns() const { return ceil_div(p.heads * p.head_dim, threads); }

  TEGULA_DEVICE void operator()() const {
    const int part = tile::block_index() / columns();
    const int index = tile::block_index() % columns() * threads + tile::thread_index();
    const int head = index / p.head_dim;
    const int channel = index % p.head_dim;
    if (head >= p.heads) return;
    float total = 0;
    for (int row = 0; row < p.batch; ++row) {
      for (int token = part; token < p.length; token += sums.parts) {
        const float gate = p.z ? silu(p.z.load(row, token, head, channel)) : 1.0F;
        total += p.x.load(row, token, head, channel) * p.out.load(row, token, head, channel) * gate;
      }
    }
    sums.line(part, channel)[head] = total;
  }
};

}  // namespace tegula::ssd::general_backward
