// The only work that follows the order of tokens. A block takes one piece of a slab's state through a row's segments,
// or its gradient back through them, and leaves it in the workspace at each edge of a chunk:
//
//   forward:   S = decay * S + sum over s of x[s][p] * to_end[s] * B[s][n]
//   backward:  E = decay * E + sum over t of dy[t][p] * from_start[t] * C[t][n]
//
// With too few such walks to fill the GPU, rows are cut into windows, which count in the walk's direction. A first pass
// finds what each window adds to the state, and only window 0 is done after it.
#pragma once

#include "ssd/gpu_backward/plan.h"
#include "ssd/gpu_backward/tiles.h"
#include "ssd/recurrence.h"

namespace tegula::ssd::general_backward {

/// Windows in chunks, and what they hand on, by [walk, window].
struct Relay {
  Windows windows;
  float* states;
  Handover* handovers;
};

template <int Count>
struct PassStates {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = resident_scans(Count);
  static constexpr int staging_bytes = tile::SharedTile<bf16, side, side>::bytes;

  Work w;
  Relay relay;
  bool first_pass;
  int stages;

  [[nodiscard]] int shared_bytes() const { return staging_bytes + stages * Ring<Count>::stage_bytes; }

  TEGULA_DEVICE void operator()() const {
    int rest = tile::block_index();
    const auto take = [&](int size) {
      const int digit = rest % size;
      rest /= size;
      return digit;
    };
    const int window = relay.windows.first_of_pass(first_pass) + take(relay.windows.per_pass());
    const int64_t handed = int64_t{rest} * relay.windows.per_pass();
    const Relay own{relay.windows, relay.states + handed * side * side, relay.handovers + handed};
    const int piece = take(w.pieces);
    const int slab = take(w.slabs);
    const int head_in_unit = take(w.unit_heads);
    const bool is_forward = take(2) == 0;
    const Unit unit = w.unit(w.first_unit + rest);
    if (head_in_unit >= unit.heads || w.p.length == 0) return;
    if (is_forward) {
      Walk<true>{w, unit, unit.first_head + head_in_unit, slab, piece}.run(own, window, first_pass, stages);
    } else {
      Walk<false>{w, unit, unit.first_head + head_in_unit, slab, piece}.run(own, window, first_pass, stages);
    }
  }

 private:
  template <bool Forward>
  struct Walk {
    static constexpr int weight_line = Forward ? TokenLine::to_end : TokenLine::from_start;

    const Work& w;
    Unit unit;
    int head;
    int slab;
    int piece;
    Planes left = (Forward ? w.x : w.dy).from(unit.row, 0, head, slab* side);
    Planes right = (Forward ? w.B : w.C).from(unit.row, 0, unit.group, piece* side);
    States states = (Forward ? w.states : w.dstates).from(w.round_chunk(unit, 0), head - unit.first_head, piece, slab);
    const float* token_lines = w.tokens_of(unit.row, head, {});

    TEGULA_DEVICE void run(const Relay& relay, int window, bool first_pass, int stages) const {
      const int near = relay.windows.begin(window);
      const int far = smaller(relay.windows.begin(window + 1), w.chunks);
      const int begin = (Forward ? near : w.chunks - far) * side;
      const int end = smaller((Forward ? far : w.chunks - near) * side, w.p.length);
      const bool is_exact = window == 0 || !first_pass;

      // A segment is loaded a step before it is looked at, and then travels with its stage.
      int token = Forward ? begin : end - 1;
      Bits loaded = segment_bits(token);
      const auto fetch = [&](const Stage<Count>& stage) {
        if (token < begin || token >= end) return;
        const auto ahead = std::bit_cast<Segment>(loaded);
        if (tile::thread_index() == 0) tile::store_shared(stage.note(), loaded);
        token = Forward ? ahead.end() : ahead.begin - 1;
        stage.start_load(stage.left, left.from(0, ahead.begin, 0, 0).first(ahead.count));
        stage.start_load(stage.right, right.from(0, ahead.begin, 0, 0).first(ahead.count));
        stage.template start_tokens<TokenLine::high, weight_line>(
            token_lines + int64_t{ahead.chunk()} * w.p.heads * TokenLine::floats + ahead.offset(), ahead.count);
        loaded = segment_bits(token);
      };
      Ring<Count> ring(staging_bytes, stages);
      ring.start(fetch);

      // A warp without channels only fetches. The first has some, and writes the handover.
      const bool is_idle = slab * side + tile::warp_index() * strip >= w.p.head_dim;
      Square state = take_over(relay, first_pass ? 0 : window);
      Handover handover{};
      TEGULA_NO_UNROLL
      for (int done = begin; done < end;) {
        const Stage<Count> stage = ring.next(fetch);
        const auto segment = std::bit_cast<Segment>(tile::load_shared<Bits>(stage.note()));
        done += segment.count;
        if (is_idle) continue;
        if (Forward ? segment.opens : segment.closes) {
          state = read_pool(Forward ? segment.initial_slot : segment.final_slot);
          handover.replaced = 1;
        } else if (is_exact) {
          leave(state, segment);
        }
        handover.log2_decay += advance(state, stage, segment.count);
        if (!Forward && segment.initial_slot != no_slot && is_exact && w.p.dinitial) {
          write_dinitial(state, segment.initial_slot);
        }
      }
      if (!first_pass) return;
      store_sums(relay.states + window * side * side, side, state);
      if (tile::thread_index() == 0) tile::store_global(relay.handovers + window, handover);
    }

    // The state after some windows. What came before a sequence's start could be NaN, so it is not multiplied.
    TEGULA_DEVICE static Square take_over(const Relay& relay, int windows) {
      Square state{};
      TEGULA_NO_UNROLL
      for (int window = 0; window < windows; ++window) {
        const Handover handover = tile::load_global(relay.handovers + window);
        const float decay = power_of_two(handover.log2_decay);
        for_each(state, [&](Row, Column, float& value) { value = handover.replaced != 0 ? 0.0F : decay * value; });
        add_sums(state, relay.states + window * side * side, side);
      }
      return state;
    }

    using Bits = tile::Vector<uint32_t, 4>;

    [[nodiscard]] TEGULA_DEVICE Bits segment_bits(int token) const {
      return tile::load_global(reinterpret_cast<const Bits*>(w.segment_at(unit.row, within(token, 0, w.p.length - 1))));
    }

    TEGULA_DEVICE void write_dinitial(Square& dstate, int slot) const {
      PoolPiece{slot, head, slab, piece}.for_each_inside(
          w.p, dstate, [&](float value, int channel, int n) { w.p.dinitial.store(value, slot, head, channel, n); });
    }

    TEGULA_DEVICE void leave(const Square& state, const Segment& segment) const {
      Terms<Count, side, side, warps> terms;
      generate(terms, state);
      Source target = states.from(segment.chunk(), 0, 0, 0).first();
      TEGULA_UNROLL
      for (int i = 0; i < Count; ++i, target.window.corner += target.term_stride) {
        store_rows(target.window, terms.terms[i], tile::shared_memory());
      }
    }

    [[nodiscard]] TEGULA_DEVICE Square read_pool(int slot) const {
      const View<4>& pool = Forward ? w.p.initial.states : w.p.final.states;
      Square state{};
      if (slot == no_slot) return state;
      PoolPiece{slot, head, slab, piece}.for_each_inside(
          w.p, state, [&](float& value, int channel, int n) { value = pool.load(slot, head, channel, n); });
      return state;
    }

    template <int WeightedTerms>
    TEGULA_DEVICE static Square intake(const Stage<Count>& stage) {
      Square added{};
      TEGULA_UNROLL
      for (int k = 0; k < side; k += strip) {
        tile::PerColumn<strip> weights;
        load(weights, stage.line(weight_line).from(k));
        const auto inputs = stage.left.template read<side, strip, warps, true>(0, k);
        Terms<WeightedTerms, side, strip, warps> weighted;
        generate(weighted, [&](Row channel, Column token) { return inputs(channel, token) * weights[token]; });
        multiply_add(added, weighted, stage.template factor<side, strip, true>(0, k));
      }
      return added;
    }

    // Gives log2 of the segment's decay.
    TEGULA_DEVICE static float advance(Square& state, const Stage<Count>& stage, int count) {
      const float exponent = stage.line(TokenLine::high).load(count - 1);
      const bool is_slow = Count == 1 && power_of_two(2 * exponent) > slow_decay;
      const Square added = is_slow ? intake<2>(stage) : intake<Count>(stage);
      const Decay<float> decay = Count == 1 ? Decay<float>{0, power_of_two(exponent)} : decay_of(exponent);
      for_each(state, [&](Row row, Column column, float& value) {
        value = Count == 1 ? decay.rest * value + added(row, column) : decay.apply(value, added(row, column));
      });
      return exponent;
    }
  };
};

}  // namespace tegula::ssd::general_backward
