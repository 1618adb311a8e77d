// The second kernel of the backward pass finds the state before each run, and the gradient of the state after it. With
// c the running sum of log2 decays and d the steps, the two are one recurrence in opposite directions:
//
//   state after     = state before   * 2^c[last] + (x * d * 2^(c[last] - c)) x B
//   gradient before = gradient after * 2^c[last] + (dy * 2^c) x C
//
// A block takes `State` columns of one or two slabs of a row, in one direction, through a ring of stages with one run
// each:
//
//   loader -> loaded -> weighers -> weighed -> scanners -> done -> storer -> freed -> loader
#pragma once

#include "ssd/sm90/state.h"
#include "ssd/sm90_backward/scales.h"

namespace tegula::ssd::sm90::backward {

template <Half T, int State>
struct Boundaries {
  static constexpr int threads = (1 + max_width) * warpgroup_size;
  static constexpr int max_stages = 6;
  static constexpr bool scaled = needs_scaling<T>;

  // Small stages are many, so a role can hold on to one while it starts on the next. That speeds up a lone scan.
  static constexpr bool hurries = State == 64;

  using GroupTile = SharedTile<T, frame_tokens, State>;

  // Index 0 is for the states, and 1 for their gradients.
  FrameView<T> slab_inputs[2];   ///< x and dy
  FrameView<T> group_inputs[2];  ///< B and C
  StateView<T, State> entries;
  StateView<T, State> dx;
  BackwardProblem problem;
  Frames frames;
  Round round;
  int width;
  int column_parts;  ///< Blocks that share the columns of a state.
  int stages;

  [[nodiscard]] TEGULA_HOST_DEVICE int group_slabs() const {
    return problem.heads / problem.groups * frames.head_slabs;
  }
  [[nodiscard]] TEGULA_HOST_DEVICE int group_units() const { return ceil_div(group_slabs(), width); }
  [[nodiscard]] TEGULA_HOST_DEVICE int units() const { return problem.batch * problem.groups * group_units(); }

  /// The states of all frames are found in the first round.
  [[nodiscard]] TEGULA_HOST_DEVICE bool is_first_round() const { return round.first + round.frames == frames.per_row; }
  [[nodiscard]] TEGULA_HOST_DEVICE int scans() const { return units() * column_parts; }
  [[nodiscard]] int blocks() const { return (is_first_round() ? 2 : 1) * scans(); }

  /// Lays out as many stages as fit, and returns the shared memory that the block needs.
  int lay_out(int available_bytes) {
    stages = std::min(int{max_stages}, (available_bytes - control_bytes) / stage_bytes());
    return control_bytes + stages * stage_bytes();
  }

  TEGULA_DEVICE void operator()() const {
    const int warp = warp_index();
    const Walk walk = find_walk();
    if (thread_index() == 0) {
      loaded().init(stages, 1);
      weighed().init(stages, walk.unit.slabs);
      done().init(stages, walk.unit.slabs * warpgroup_warps);
      freed().init(stages, 1);
      fence_shared_for_async();
    }
    if (thread_index() == warp_size) {
      const auto prefetch = [](const auto&... views) { (views.prefetch_descriptor(), ...); };
      prefetch(slab_inputs[walk.reversed], group_inputs[walk.reversed], entries, dx);
    }
    sync_block();
    wait_for_previous_grid();
    allow_next_grid();
    if (warp < warpgroup_warps) {
      shrink_registers<72>();
      if (warp == 0) load_stages(walk);
      if (warp == 1) store_stages(walk);
      if (warp >= 2 && warp - 2 < walk.unit.slabs) weigh_stages(walk, warp - 2);
    } else {
      grow_registers<216>();
      if (const int slab = warp / warpgroup_warps - 1; slab < walk.unit.slabs) scan_stages(walk, slab);
    }
  }

 private:
  struct Walk {
    Unit unit;
    int reversed;
    int column;  // Of the state.
  };

  using Tokens = Operand<T, slab_channels, frame_tokens, warpgroup_warps>;

  // What a scanner needs of a run.
  struct Intake {
    RunEnds ends;
    float decay;
    float scale;  // For float16: what the tokens are divided by.
    bool is_last;
    Tokens tokens;  // x or dy, weighted.
  };

  struct Scan {
    SlabState<State> state = {};
    float scale = 1;  // For float16: what the state is divided by.

    TEGULA_DEVICE SlabState<State>& unscaled() {
      if constexpr (scaled) state.scale(scale);
      scale = 1;
      return state;
    }
  };

  // The small things of a stage.
  struct Notes {
    static constexpr int slab_bytes = FrameWeights::bytes + FrameWeights::vector_bytes + (scaled ? 32 : 16);
    static constexpr int bytes = 48 + max_width * slab_bytes;

    Shared base;

    [[nodiscard]] TEGULA_DEVICE Shared run() const { return base; }
    [[nodiscard]] TEGULA_DEVICE Shared ends() const { return base + 16; }
    [[nodiscard]] TEGULA_DEVICE Shared token() const { return base + 32; }  ///< The frame's first.
    [[nodiscard]] TEGULA_DEVICE Shared is_last() const { return base + 36; }
    [[nodiscard]] TEGULA_DEVICE Shared has_tiles() const { return base + 40; }
    [[nodiscard]] TEGULA_DEVICE Shared run_number() const { return base + 44; }
    [[nodiscard]] TEGULA_DEVICE FrameWeights weights(int slab) const { return {base + 48 + slab * slab_bytes}; }

    /// What multiplies x or dy; two tokens share a `PairFactor`.
    [[nodiscard]] TEGULA_DEVICE TokenValues intake(int slab) const {
      return {weights(slab).base + FrameWeights::bytes};
    }
    [[nodiscard]] TEGULA_DEVICE Shared decay(int slab) const { return intake(slab).base + FrameWeights::vector_bytes; }

    // For float16 only.
    [[nodiscard]] TEGULA_DEVICE Shared intake_scale(int slab) const { return decay(slab) + 4; }
    [[nodiscard]] TEGULA_DEVICE Shared extent(int slab) const { return decay(slab) + 8; }
    [[nodiscard]] TEGULA_DEVICE Peak<warpgroup_warps> peak(int slab) const { return {decay(slab) + 16}; }
  };

  static constexpr int notes_offset = 4 * max_stages * Barrier::bytes;
  static constexpr int control_bytes = round_up(notes_offset + max_stages * Notes::bytes, 1024);

  TEGULA_DEVICE static StageBarriers barriers(int index) {
    return {shared_memory() + index * max_stages * Barrier::bytes};
  }
  TEGULA_DEVICE static StageBarriers loaded() { return barriers(0); }
  TEGULA_DEVICE static StageBarriers weighed() { return barriers(1); }
  TEGULA_DEVICE static StageBarriers done() { return barriers(2); }
  TEGULA_DEVICE static StageBarriers freed() { return barriers(3); }
  TEGULA_DEVICE static Notes notes(Cursor at) { return {shared_memory() + notes_offset + at.stage * Notes::bytes}; }
  TEGULA_DEVICE static bool is_last(Cursor at) { return shuffle(load_shared<int>(notes(at).is_last()), 0) != 0; }

  [[nodiscard]] TEGULA_HOST_DEVICE int stage_bytes() const { return GroupTile::bytes + width * FrameTile<T>::bytes; }
  [[nodiscard]] TEGULA_DEVICE GroupTile group_tile(Cursor at) const {
    return {shared_memory() + control_bytes + at.stage * stage_bytes()};
  }
  [[nodiscard]] TEGULA_DEVICE FrameTile<T> slab_tile(Cursor at, int slab) const {
    return {group_tile(at).base + GroupTile::bytes + slab * FrameTile<T>::bytes};
  }

  /// The state leaves from where x or dy came in.
  [[nodiscard]] TEGULA_DEVICE StateTile<T, State> state_tile(Cursor at, int slab) const {
    return {slab_tile(at, slab).base};
  }

  [[nodiscard]] TEGULA_DEVICE Walk find_walk() const {
    const int index = block_index() / column_parts % units();
    const int skipped = index % group_units() * width;
    const int group = index / group_units() % problem.groups;
    return {{index / group_units() / problem.groups, group, group * group_slabs() + skipped,
             smaller(width, group_slabs() - skipped)},
            is_first_round() ? block_index() / scans() : 1,
            block_index() % column_parts * State};
  }

  [[nodiscard]] TEGULA_DEVICE int head_of(Walk walk, int slab) const {
    return (walk.unit.first_slab + slab) / frames.head_slabs;
  }
  [[nodiscard]] TEGULA_DEVICE int channel_of(Walk walk, int slab) const {
    return (walk.unit.first_slab + slab) % frames.head_slabs * slab_channels;
  }

  TEGULA_DEVICE void load_stages(Walk walk) const {
    Cursor at;
    const int turns = walk.reversed != 0 ? round.frames : frames.per_row;
    for (int turn = 0; turn < turns; ++turn) {
      const int place = walk.reversed != 0 ? round.first + turns - 1 - turn : turn;
      const int runs = frames.runs_in(walk.unit.row * frames.per_row + place);
      for (int run = 0; run < runs; ++run, at.advance(stages)) {
        freed().wait_previous_turn(at);
        if (!elect_lane()) continue;
        const bool last = turn == turns - 1 && run == runs - 1;

        // Nothing uses the state that a sequence leaves, unless it is the gradient of its initial state. But
        // float16 needs every run's extent.
        const bool goes_on = run == runs - 1 && (!last || (walk.reversed != 0 && round.first > 0));
        const bool has_tiles = scaled || goes_on || (walk.reversed != 0 && problem.dinitial);
        const int number = walk.reversed != 0 ? runs - 1 - run : run;
        store_shared(notes(at).token(),
                     Vector<int, 4>{{place * frame_tokens, last ? 1 : 0, has_tiles ? 1 : 0, number}});
        load_stage(walk, at, place, number, has_tiles);
      }
    }
  }

  TEGULA_DEVICE void load_stage(Walk walk, Cursor at, int place, int run, bool has_tiles) const {
    const Unit unit = walk.unit;
    const int frame = unit.row * frames.per_row + place;
    const int token = place * frame_tokens;
    const Barrier barrier = loaded()[at];
    const int tile_bytes = has_tiles ? GroupTile::bytes + unit.slabs * FrameTile<T>::bytes : 0;
    barrier.arrive_and_expect(int{sizeof(ListedRun)} + unit.slabs * FrameWeights::bytes + tile_bytes);
    TEGULA_UNROLL
    for (int slab = 0; slab < max_width; ++slab) {
      if (slab >= unit.slabs) break;
      const int head = head_of(walk, slab);
      const int corner[] = {unit.row, token, head, channel_of(walk, slab)};
      if (has_tiles) tma_load(slab_tile(at, slab), slab_inputs[walk.reversed], corner, barrier);
      bulk_load(notes(at).weights(slab).base, frames.weights_of(problem, frame, head), FrameWeights::bytes, barrier);
    }
    if (has_tiles)
      tma_load(group_tile(at), group_inputs[walk.reversed], {unit.row, token, unit.group, walk.column}, barrier);
    bulk_load(notes(at).run(), frames.listed(frame, run), sizeof(ListedRun), barrier);
  }

  TEGULA_DEVICE void weigh_stages(Walk walk, int slab) const {
    Cursor at;
    for (bool last = false; !last; at.advance(stages)) {
      loaded().wait(at);
      last = is_last(at);
      const auto run = load_shared<FrameRun>(notes(at).run());
      const FrameWeights weights = notes(at).weights(slab);
      const LaneTokens log_decay = load_lane_tokens(weights.log_decay());
      const LaneTokens step = load_lane_tokens(weights.step());
      const auto total = load_shared<float>(weights.log_decay().at(run.end - 1));
      LaneTokens intake;
      LaneTokens weight;  // The intake without its decay.
      TEGULA_UNROLL
      for (int i = 0; i < lane_tokens; ++i) {
        const bool is_own = lane_token(i) >= run.begin && lane_token(i) < run.end;
        const float value =
            walk.reversed != 0 ? power_of_two(log_decay[i]) : step[i] * power_of_two(total - log_decay[i]);
        intake[i] = is_own ? value : 0;
        weight[i] = !is_own ? 0 : walk.reversed != 0 ? 1 : step[i];
      }
      if (run.end - run.begin < frame_tokens && load_shared<int>(notes(at).has_tiles()) != 0) {
        clear_outside<warp_size>(slab_tile(at, slab), run.begin, run.end, lane_index());
        if (slab == 0) clear_outside<warp_size>(group_tile(at), run.begin, run.end, lane_index());
        fence_shared_for_async();
        if constexpr (scaled) sync_warp();
      }
      float factor = 1;
      if constexpr (scaled) {
        const float largest = largest_in(slab_tile(at, slab));
        const float scale = scale_or_nan<factor_bits>(largest * largest_in(intake));
        const Vector<float, 4> found{{power_of_two(total), scale, largest * largest_in(weight)}};
        if (lane_index() == 0) store_shared(notes(at).decay(slab), found);
        factor = inverse_of_scale(scale);
      } else if (lane_index() == 0) {
        store_shared(notes(at).decay(slab), power_of_two(total));
      }
      TEGULA_UNROLL
      for (int i = 0; i < lane_tokens; i += 2) {
        store_shared(notes(at).intake(slab).at(lane_token(i)),
                     PairFactor<T>::of(intake[i] * factor, intake[i + 1] * factor));
      }
      weighed()[at].arrive_warp();
    }
  }

  TEGULA_DEVICE void scan_stages(Walk walk, int slab) const {
    const int row_slab = walk.unit.row * problem.heads * frames.head_slabs + walk.unit.first_slab + slab;
    const PieceState<State> carried(frames.carried, row_slab * column_parts + walk.column / State);
    Scan scan;
    if (!is_first_round()) carried.add_to(scan.state, 1);
    Cursor at;
    Intake intake = take_in(at, slab);
    if constexpr (hurries) {
      // ptxas would give one operand that went round the loop the registers of the product that is still running.
      Intake other;
      while (scan_run(scan, intake, other, at, walk, slab) && scan_run(scan, other, intake, at, walk, slab)) {
      }
    } else {
      while (scan_run(scan, intake, intake, at, walk, slab)) {
      }
    }
    if (walk.reversed != 0 && round.first > 0) carried.store(scan.unscaled());
  }

  // False after the last run. Otherwise `at` has moved on, and `next` is ready.
  TEGULA_DEVICE bool scan_run(Scan& scan, Intake& intake, Intake& next, Cursor& at, Walk walk, int slab) const {
    SlabState<State>& state = scan.state;
    const bool reversed = walk.reversed != 0;
    const bool more = !intake.is_last;
    const auto state_in = [&](const View<4>& states, int slot) {
      return PoolState::of(problem, states, slot, head_of(walk, slab), channel_of(walk, slab)).from_column(walk.column);
    };
    if ((reversed ? intake.ends.closes : intake.ends.opens) != 0) {
      fill(state.parts[0], 0);
      scan.scale = 1;
      const int slot = reversed ? intake.ends.final_slot : intake.ends.initial_slot;
      if (slot != no_slot) state_in(reversed ? problem.final.states : problem.initial.states, slot).load(state);
    }
    const bool is_slow = !scaled && shuffle(intake.decay, 0) > slow_decay;
    Tokens rest;
    if constexpr (!scaled) {
      if (is_slow) rest = left_out(intake.tokens, at, slab);
    }
    write_state(scan, at, slab);
    state.scale(intake.decay * (scan.scale * inverse_of_scale(intake.scale)));
    scan.scale = intake.scale;
    start_product(state.parts[0], intake.tokens, group_tile(at));
    commit_products();
    if (is_slow) {
      start_product(state.parts[0], rest, group_tile(at));
      commit_products();
    }

    const Barrier finished = done()[at];
    at.advance(stages);
    if (hurries && more) next = take_in(at, slab);
    state.await();
    finished.arrive_warp();
    if (reversed && problem.dinitial && intake.ends.initial_slot != no_slot) {
      state_in(problem.dinitial, intake.ends.initial_slot).store(scan.unscaled());
    }
    if (!hurries && more) next = take_in(at, slab);
    return more;
  }

  [[nodiscard]] TEGULA_DEVICE Intake take_in(Cursor at, int slab) const {
    weighed().wait(at);
    Intake intake{.ends = load_shared<RunEnds>(notes(at).ends()), .decay = load_shared<float>(notes(at).decay(slab))};
    intake.scale = scaled ? load_shared<float>(notes(at).intake_scale(slab)) : 1;
    intake.is_last = is_last(at);
    intake.tokens = weigh(at, slab, [](PairFactor<T> factor, uint32_t pair, int) { return factor.times(pair); });
    return intake;
  }

  // What rounding took from the weighted tokens.
  [[nodiscard]] TEGULA_DEVICE Tokens left_out(const Tokens& weighted, Cursor at, int slab) const {
    return weigh(at, slab, [&](PairFactor<T> factor, uint32_t pair, int word) {
      return factor.rest(pair, weighted.values[0][word]);
    });
  }

  // The stage's x or dy, with `product(factor, pair, word)` for each pair of tokens.
  template <class Product>
  [[nodiscard]] TEGULA_DEVICE Tokens weigh(Cursor at, int slab, Product product) const {
    using Factors = Vector<PairFactor<T>, 2>;
    Factors factors[frame_tokens / mask_square];
    TEGULA_UNROLL
    for (int index = 0; index < frame_tokens / mask_square; ++index) {
      factors[index] = notes(at).intake(slab).template square<Factors>(index);
    }
    Tokens tokens;
    load(tokens, transposed(slab_tile(at, slab)));
    Tokens::template for_each<2>([&](Row row, Column token) {
      const int word = Tokens::index(row, token) / 2;
      tokens.values[0][word] = product(factors[token.slot / 4][token.slot / 2 % 2], tokens.values[0][word], word);
    });
    return tokens;
  }

  // Each warp overwrites only the channels that it alone has read. The storer fences these stores for TMA.
  TEGULA_DEVICE void write_state(const Scan& scan, Cursor at, int slab) const {
    const auto& state = scan.state.parts[0];
    float factor = 1;
    if constexpr (scaled) {
      notes(at).peak(slab).offer(largest_held(state));
      sync_threads(1 + slab, warpgroup_size);
      const float scale = scale_or_nan<state_bits>(notes(at).peak(slab).largest() * scan.scale);
      if (thread_index() % warpgroup_size == 0)
        store_shared(notes(at).extent(slab) + offsetof(Extent, state_scale), scale);
      factor = scan.scale * inverse_of_scale(scale);
    }
    TEGULA_UNROLL
    for (int index = 0; index < State / mask_square; ++index) {
      Operand<T, slab_channels, mask_square, warpgroup_warps> rounded;
      generate(rounded,
               [&](Row row, Column column) { return state(row, shifted<mask_square>(column, index)) * factor; });
      store(transposed(state_tile(at, slab)), rounded, 0, index * mask_square);
    }
  }

  TEGULA_DEVICE void store_extent(Walk walk, Cursor at, int token, int slab) const {
    Extents* target =
        frames.extents_of(problem, walk.unit.row * frames.per_row + token / frame_tokens,
                          load_shared<int>(notes(at).run_number()), walk.unit.first_slab + slab, walk.column / State);
    store_global(walk.reversed != 0 ? &target->backward : &target->forward,
                 load_shared<Extent>(notes(at).extent(slab)));
  }

  TEGULA_DEVICE void store_stages(Walk walk) const {
    Cursor at;
    Cursor held{-1};
    for (bool last = false; !last; held = at, at.advance(stages)) {
      done().wait(at);
      last = is_last(at);
      const auto run = load_shared<FrameRun>(notes(at).run());
      const int entry = walk.reversed != 0 ? run.gradient_entry : run.state_entry;
      const int token = load_shared<int>(notes(at).token());
      if (scaled && lane_index() < walk.unit.slabs) store_extent(walk, at, token, lane_index());
      fence_shared_for_async();
      sync_warp();
      if (!elect_lane()) continue;
      TEGULA_UNROLL
      for (int slab = 0; slab < max_width; ++slab) {
        if (slab >= walk.unit.slabs || entry == no_entry) break;
        const int head = head_of(walk, slab);
        if (entry == entry_in_dx) {
          tma_store(dx,
                    {walk.unit.row, token + walk.column + walk.reversed * half_tokens, head, channel_of(walk, slab)},
                    state_tile(at, slab));
        } else {
          tma_store(entries, {entry, walk.column, head, channel_of(walk, slab)}, state_tile(at, slab));
        }
      }
      commit_stores();
      if (hurries && width == 1 && !last) {
        wait_stores_read<1>();
        if (held.stage >= 0) freed()[held].arrive();
      } else {
        wait_stores_read();
        freed()[at].arrive();
      }
    }
  }
};

}  // namespace tegula::ssd::sm90::backward
