// The planner warp turns the block's items into commands, one for each run.
#pragma once

#include "ssd/sm90/block.h"
#include "ssd/split.h"
#include "ssd/warp_search.h"

namespace tegula::ssd::sm90 {

template <class Block>
class Planner {
 public:
  TEGULA_DEVICE explicit Planner(const Block& block) : block_(block) {}

  TEGULA_DEVICE void run() {
    const Problem& problem = block_.problem;
    if (problem.cu_seqlens || problem.seq_idx || problem.save_positions || problem.initial.slots ||
        problem.final.slots) {
      block_.await_inputs();
    }
    const Schedule& schedule = block_.schedule;
    const int items = Block::has_output ? schedule.output_items() : schedule.summary_items();
    for (int index = block_index(); index < items; index += block_count()) {
      if constexpr (Block::has_output) {
        plan_output(schedule.output_item(index));
      } else {
        plan_summary(schedule.summary_item(index));
      }
    }
    publish({.flags = Span::stop}, {}, {});
  }

 private:
  // Whether a later item may overwrite a run's initial state: when it ends the sequence, or the row that owns the
  // state.
  [[nodiscard]] TEGULA_DEVICE bool reads_copy(const Run& run, Item item) const {
    const Problem& problem = block_.problem;
    return run.outlasts || (problem.seq_idx && !problem.initial.slots && item.to < problem.length);
  }

  TEGULA_DEVICE void plan_output(Item item) {
    const Schedule& schedule = block_.schedule;
    const Unit unit = schedule.unit(item.unit);
    bool first = true;
    for (Runs<WarpSearch> runs(block_.problem, unit.row, item.from, item.to); !runs.done(); first = false) {
      const Run run = runs.next();
      Slots slots{run.initial_slot, run.final_slot, run.saved_slot, 0};
      int flags = run.final_slot != no_slot || run.saved_slot != no_slot ? Span::writes_state : 0;
      if (run.opens && run.initial_slot == no_slot) {
        flags |= Span::starts_from_zero;
      } else if (run.opens && !reads_copy(run, item)) {
        flags |= Span::starts_from_pool;
      } else if (run.opens) {
        flags |= Span::starts_from_copy;
        slots.piece = schedule.piece_index(item.unit, run.begin / schedule.piece_tokens);
      } else if (first) {
        flags |= Span::starts_from_pieces;
        slots.piece = schedule.piece_index(item.unit, item.part * schedule.segment_pieces - 1);
      }
      publish({flags, run.begin, run.end, unit.slabs}, unit, slots);
    }
  }

  // Only the last sequence of a piece has a share in the state at its end. An earlier one gets an empty run, if its
  // initial state is to be copied.
  TEGULA_DEVICE void plan_summary(Item item) {
    const Unit unit = block_.schedule.unit(item.unit);
    Slots slots{no_slot, no_slot, no_slot, block_.schedule.piece_index(item.unit, item.part)};
    Span span{Span::writes_state, item.from, item.to, unit.slabs};
    bool copies = false;
    for (Runs<WarpSearch> runs(block_.problem, unit.row, item.from, item.to); !runs.done();) {
      const Run run = runs.next();
      if (!run.opens) continue;
      if (copies) publish({Span::starts_from_pool, span.begin, span.begin, unit.slabs}, unit, slots);
      copies = run.initial_slot != no_slot && reads_copy(run, item);
      span.flags |= Span::opens_sequence;
      span.begin = run.begin;
      slots.initial = run.initial_slot;
    }
    span.flags |= slots.initial == no_slot ? Span::starts_from_zero : Span::starts_from_pool;
    publish(span, unit, slots);
  }

  TEGULA_DEVICE void publish(Span span, Unit unit, Slots slots) {
    if (!started_) Block::await_barriers();
    started_ = true;
    Block::obeyed().wait_previous_turn(at_);
    if (elect_lane()) {
      Block::command(at_).write(span, unit, slots);
      Block::planned()[at_].arrive();
    }
    at_.advance(Block::commands);
  }

  const Block& block_;
  Cursor at_;
  bool started_ = false;  ///< The first run is planned while other warps set the barriers up.
};

}  // namespace tegula::ssd::sm90
