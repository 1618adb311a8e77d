// The only work that follows the order of tokens. A block takes one piece of a state through a row's segments, or its
// gradient back through them, and leaves it in the workspace at each edge of a chunk:
//
//   forward:   S = decay * S + sum over s of x[s][p] * to_end[s] * B[s][n]
//   backward:  E = decay * E + sum over t of dy[t][p] * from_start[t] * C[t][n]
//
// Each pair of warps has 32 channels, and the two pairs may lie in different heads of a unit.
//
// With too few such walks to fill the GPU, rows are cut into windows, which count in the walk's direction. A first pass
// finds what each window adds to the state, and only window 0 is done after it.
#pragma once

#include "ssd/gpu_backward/plan.h"
#include "ssd/gpu_backward/tiles.h"
#include "ssd/recurrence.h"

namespace tegula::ssd::general_backward {

/// Windows in chunks, and what they hand on, by [walk, window]. Each pair of warps has its own handover.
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
    const Relay own{relay.windows, relay.states + handed * side * side, relay.handovers + 2 * handed + pair()};
    const int piece = take(w.pieces);
    const int first_half = 2 * take(w.pairs_of_halves(w.unit_heads));
    const bool is_forward = take(2) == 0;
    const Unit unit = w.unit(w.first_unit + rest);
    if (first_half >= unit.heads * w.head_halves() || w.p.length == 0) return;
    const int head = smaller((first_half + pair()) / w.head_halves(), unit.heads - 1);
    const int channel = (first_half + pair() - head * w.head_halves()) * half;
    if (is_forward) {
      Walk<true>{w, unit, unit.first_head + head, channel, piece}.run(own, window, first_pass, stages);
    } else {
      Walk<false>{w, unit, unit.first_head + head, channel, piece}.run(own, window, first_pass, stages);
    }
  }

 private:
  static constexpr int pair_threads = 2 * tile::warp_size;

  /// x or dy, with a panel for each pair of warps.
  using Inputs = tile::SharedTile<Value<Count>, side, side, half * sizeof(Value<Count>)>;

  TEGULA_DEVICE static int pair() { return tile::warp_index() / 2; }

  template <bool Forward>
  struct Walk {
    static constexpr int weight_line = Forward ? TokenLine::to_end : TokenLine::from_start;
    static constexpr int first_line = std::min(weight_line, TokenLine::high);

    const Work& w;
    Unit unit;
    int head;
    int channel;  ///< This pair's first, which may lie past the head's end.
    int piece;
    int top = pair() * half;  ///< Its first row.
    Planes<Value<Count>> left = (Forward ? w.x : w.dy).template as<Value<Count>>().from(unit.row, 0, head, channel);
    Planes<bf16> right = (Forward ? w.B : w.C).from(unit.row, 0, unit.group, piece* side);
    States states =
        (Forward ? w.states : w.dstates).from(w.round_chunk(unit, 0), head - unit.first_head, piece, channel - top);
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
        loaded = segment_bits(token);
        if (!hands_on(ahead)) return;
        tile::load_whole_pieces<pair_threads>(Inputs{stage.left.base}.template part<side, half>(0, top),
                                              left.from(0, ahead.begin, 0, 0).first(ahead.count).window,
                                              tile::thread_index());
        stage.start_load(stage.right, right.from(0, ahead.begin, 0, 0).first(ahead.count));
        with_own_lines(stage).template start_tokens<first_line, first_line + 1, pair_threads>(
            token_lines + int64_t{ahead.chunk()} * w.p.heads * TokenLine::floats + ahead.offset(), ahead.count);
      };
      Ring<Count> ring(staging_bytes, stages);
      ring.start(fetch);

      // A warp without channels only fetches. A pair's first has some if either has, and writes the handover.
      const bool is_idle = channel - top + tile::warp_index() * strip >= w.p.head_dim;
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
        if (!hands_on(segment)) continue;
        handover.log2_decay += advance(state, with_own_lines(stage), segment.count);
        if (is_exact && has_dinitial(segment)) write_dinitial(state, segment.initial_slot);
      }
      if (!first_pass) return;
      store_sums(relay.states + window * side * side, side, state);
      if (tile::thread_index() % pair_threads == 0) tile::store_global(relay.handovers + 2 * window, handover);
    }

    // A pair needs two lines, and the second keeps its own in the room of the two before them.
    [[nodiscard]] TEGULA_DEVICE Stage<Count> with_own_lines(Stage<Count> stage) const {
      stage.tokens = stage.tokens.from(top == 0 ? 0 : -2 * side);
      return stage;
    }

    [[nodiscard]] TEGULA_DEVICE bool has_dinitial(const Segment& segment) const {
      return !Forward && segment.initial_slot != no_slot && w.p.dinitial;
    }

    // Whether anything reads the state that the walk has after a segment.
    [[nodiscard]] TEGULA_DEVICE bool hands_on(const Segment& segment) const {
      return !(Forward ? segment.closes : segment.opens) || has_dinitial(segment);
    }

    // The state after some windows. What came before a sequence's start could be NaN, so it is not multiplied.
    TEGULA_DEVICE static Square take_over(const Relay& relay, int windows) {
      Square state{};
      TEGULA_NO_UNROLL
      for (int window = 0; window < windows; ++window) {
        const Handover handover = tile::load_global(relay.handovers + 2 * window);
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
      PoolPiece{slot, head, channel - top, piece}.for_each_inside(
          w.p, dstate, [&](float value, int row, int n) { w.p.dinitial.store(value, slot, head, row, n); });
    }

    TEGULA_DEVICE void leave(const Square& state, const Segment& segment) const {
      Terms<Count, side, side, warps> terms;
      generate(terms, state);
      Source<bf16> target = states.from(segment.chunk(), 0, 0, 0).first();
      TEGULA_UNROLL
      for (int i = 0; i < Count; ++i, target.window.corner += target.term_stride) {
        store_rows(target.window, terms.terms[i], tile::shared_memory());
      }
    }

    [[nodiscard]] TEGULA_DEVICE Square read_pool(int slot) const {
      const View<4>& pool = Forward ? w.p.initial.states : w.p.final.states;
      Square state{};
      if (slot == no_slot) return state;
      PoolPiece{slot, head, channel - top, piece}.for_each_inside(
          w.p, state, [&](float& value, int row, int n) { value = pool.load(slot, head, row, n); });
      return state;
    }

    template <int WeightedTerms>
    TEGULA_DEVICE static Square intake(const Stage<Count>& stage) {
      Square added{};
      TEGULA_UNROLL
      for (int k = 0; k < side; k += strip) {
        tile::PerColumn<strip> weights;
        load(weights, stage.line(weight_line).from(k));
        std::conditional_t<Count == 1, tile::Operand<bf16, side, strip, warps>, Strip> inputs;
        load(inputs, transposed(Inputs{stage.left.base}), 0, k);
        Terms<WeightedTerms, side, strip, warps> weighted;
        generate(weighted, [&](Row row, Column token) { return inputs(row, token) * weights[token]; });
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
