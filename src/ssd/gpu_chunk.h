// One block's scan of 64 channels of a head, 64 tokens at a time, for any sizes and strides. For tokens s <= t:
//
//   out[p][t] = decay(start, t) * (S C^T)[p][t] + sum over s of x[p][s] * (C B^T)[t][s] * decay(s, t) * step[s]
//   S = decay(start, end) * S + sum over s of x[p][s] * decay(s, end) * step[s] * B[s][n]
#pragma once

#include "tegula/math/integer.h"

#include "ssd/gpu_terms.h"
#include "ssd/problem.h"
#include "ssd/recurrence.h"

namespace tegula::ssd::general {

using tile::Column;
using tile::Row;

constexpr int side = 64;  ///< Tokens in a chunk, and channels in a block.
constexpr int warps = 4;
constexpr int block_threads = warps * tile::warp_size;
constexpr int piece_columns = 16;

using Piece = tile::Accumulator<side, piece_columns, warps>;
using Square = tile::Accumulator<side, side, warps>;

/// A block's state in the workspace, as pieces of [channel][16]. It has no upper size there, and mostly stays in the
/// cache. Each thread meets only its own elements, so no barrier guards it.
struct State {
  using Pair = tile::Vector<float, 2>;

  float* values;

  TEGULA_HOST_DEVICE static int64_t floats(int state) { return int64_t{side} * round_up(state, piece_columns); }

  [[nodiscard]] TEGULA_DEVICE Pair* at(int first, int row, int column) const {
    return reinterpret_cast<Pair*>(values + (first * side + row * piece_columns + column));
  }

  [[nodiscard]] TEGULA_DEVICE Piece read(int first) const {
    Piece piece;
    for_each_pair(piece, [&](Row row, Column column, float& left, float& right) {
      const Pair pair = tile::load_global(at(first, row, column));
      left = pair[0];
      right = pair[1];
    });
    return piece;
  }

  TEGULA_DEVICE void write(int first, Piece piece) const {
    for_each_pair(piece, [&](Row row, Column column, float& left, float& right) {
      tile::store_global(at(first, row, column), Pair{left, right});
    });
  }
};

/// state = 2^exponent * state + added
TEGULA_DEVICE void decay_and_add(Piece& state, float exponent, const Piece& added) {
  const Decay<float> decay = decay_of(exponent);
  for_each(state, [&](Row row, Column column, float& value) { value = decay.apply(value, added(row, column)); });
}

/// A token's step, and log2 of the decay from the chunk's start through it. That sum is kept as two floats, since
/// differences of it must stay exact after a few harsh tokens have made it large.
struct alignas(16) Token {
  float step;
  float high;
  float low;
  float unused;

  [[nodiscard]] TEGULA_DEVICE float decay_to(Token later) const {
    return power_of_two((later.high - high) + (later.low - low));
  }
};

template <class T>
struct ChunkScan {
  // Inputs are exact. What is computed from them gets at least 16 bits, so only the output's own rounding shows.
  static constexpr int computed_terms = std::max(2, exact_terms<T>);
  using Input = SharedTerms<exact_terms<T>, side>;
  using Mixer = SharedTerms<computed_terms, side>;
  static constexpr int staged_columns = Half<T> ? side : side / 2;  ///< Of B and C, so that all fits in 64 KB.
  using Staged = SharedTerms<exact_terms<T>, side, staged_columns>;
  static_assert(Mixer::bytes <= 2 * Staged::bytes, "the mixer takes the place of B and C");
  static constexpr int shared_bytes = Input::bytes + 2 * Staged::bytes + side * sizeof(Token);

  const Problem& p;
  int row;
  int head;
  int first_channel;
  State state;

  Input x{tile::shared_memory()};   // [token][channel]
  Staged B{x.base + Input::bytes};  // [token][state]
  Staged C{B.base + Staged::bytes};
  Mixer mixer{B.base};  // [t][s]
  tile::SharedArray<Token> tokens{C.base + Staged::bytes};

  /// Takes the state through `count` tokens, and gives log2 of their decay.
  [[nodiscard]] TEGULA_DEVICE float advance(int first, int count, bool with_output) const {
    tile::sync_block();
    if (tile::warp_index() == 0) read_steps(first, count);
    fetch(x, p.x, first, count, head, first_channel, p.head_dim);
    tile::sync_block();

    const Token last = tokens.load(side - 1);
    const auto inputs = x.template read<side, side, warps, true>(0, 0);
    Terms<computed_terms, side, side, warps> weighted;
    generate(weighted, [&](Row channel, Column s) {
      const Token token = tokens.load(s);
      return inputs(channel, s) * (token.step * token.decay_to(last));
    });

    Square out{};
    Square scores{};
    Piece next = state.read(0);
    TEGULA_NO_UNROLL
    for (int n = 0; n < p.state; n += piece_columns) {
      const int staged = n % staged_columns;
      if (staged == 0) stage_group(first, count, n, with_output);
      Piece piece = next;
      if (n + piece_columns < p.state) next = state.read(n + piece_columns);
      if (with_output) {
        Terms<computed_terms, side, piece_columns, warps> old;
        generate(old, piece);
        multiply_add(out, old, C.template read<side, piece_columns>(0, staged));
        multiply_add(scores, C.template read<side, piece_columns, warps>(0, staged),
                     B.template read<side, piece_columns>(0, staged));
      }
      Piece added{};
      multiply_add(added, weighted, B.template read<piece_columns, side, 1, true>(staged, 0));
      decay_and_add(piece, last.high, added);
      state.write(n, piece);
    }

    if (with_output) {
      for_each(out, [&](Row, Column t, float& value) { value *= Token{}.decay_to(tokens.load(t)); });
      add_own_tokens(out, scores, count);
      write_output(out, first, count);
    }
    return last.high;
  }

 private:
  // Tokens past `count` have no step, and so no decay.
  TEGULA_DEVICE void read_steps(int first, int count) const {
    const float a = p.A.load(head);
    const float bias = p.dt_bias ? p.dt_bias.load(head) : 0.0F;
    double before = 0;
    TEGULA_UNROLL
    for (int base = 0; base < side; base += tile::warp_size) {
      const int t = base + tile::lane_index();
      const float step = t < count ? p.step_rule(p.dt.load(row, first + t, head) + bias) : 0.0F;
      const double sum = before + tile::prefix_sum<double>(t < count ? log2_decay(step, a) : 0.0F);
      const auto high = static_cast<float>(sum);
      tokens.store(t, {.step = step, .high = high, .low = static_cast<float>(sum - high)});
      before = tile::shuffle(sum, tile::warp_size - 1);
    }
  }

  template <class Target>
  TEGULA_DEVICE void fetch(Target target, const View<4>& source, int first, int count, int third, int column,
                           int columns) const {
    const tile::Window<const T> window{source.at<T>(row, first, third, column), source.strides[1], count,
                                       columns - column};
    target.template fetch<block_threads>(window, source.strides[3]);
  }

  TEGULA_DEVICE void stage_group(int first, int count, int n, bool with_output) const {
    const int group = head / (p.heads / p.groups);
    tile::sync_block();
    TEGULA_NO_UNROLL
    for (int which = 0; which < (with_output ? 2 : 1); ++which) {
      fetch(which == 0 ? B : C, which == 0 ? p.B : p.C, first, count, group, n, p.state);
    }
    tile::sync_block();
  }

  TEGULA_DEVICE void add_own_tokens(Square& out, const Square& scores, int count) const {
    Terms<computed_terms, side, side, warps> weights;
    generate(weights, [&](Row t, Column s) {
      const Token source = tokens.load(s);
      const float weight = scores(t, s) * (source.step * source.decay_to(tokens.load(t)));
      return s <= t ? weight : 0.0F;
    });
    tile::sync_block();
    mixer.write(weights);
    tile::sync_block();
    TEGULA_NO_UNROLL
    for (int s = 0; s < count; s += piece_columns) {
      multiply_add(out, x.template read<side, piece_columns, warps, true>(0, s),
                   mixer.template read<side, piece_columns>(0, s));
    }
  }

  TEGULA_DEVICE void write_output(Square& out, int first, int count) const {
    const int channels = p.head_dim - first_channel;
    if (p.D) {
      tile::PerRow<side, warps> skip;
      for_each(skip, [&](Row c, float& value) { value = c < channels ? p.D.load(head, first_channel + c) : 0.0F; });
      const auto inputs = x.template read<side, side, warps, true>(0, 0);
      for_each(out, [&](Row c, Column t, float& value) { value += skip[c] * inputs(c, t); });
    }
    if (p.z) {
      // The gate passes through x's tile, to be read in whole rows.
      tile::sync_block();
      fetch(x, p.z, first, count, head, first_channel, p.head_dim);
      tile::sync_block();
      const auto gate = x.template read<side, side, warps, true>(0, 0);
      for_each(out, [&](Row c, Column t, float& value) { value *= silu(gate(c, t)); });
    }
    T* corner = p.out.at<T>(row, first, head, first_channel);
    for_each(out, [&](Row c, Column t, float& value) {
      T* target = corner + c * p.out.strides[3] + t * p.out.strides[1];
      const T rounded = from_float<T>(value);
      if (c < channels && t < count) *target = rounded;
    });
  }
};

}  // namespace tegula::ssd::general
