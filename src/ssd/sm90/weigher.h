// A weigher warp turns one slab's dt into its `Weights`. It takes several chunks at once, so that one wait for
// memory serves them all.
#pragma once

#include "tegula/math/split_factor.h"

#include "ssd/range.h"
#include "ssd/sm90/block.h"

namespace tegula::ssd::sm90 {

/// One value for each of a lane's tokens.
template <int Count>
struct LaneValues {
  static constexpr int lane_tokens = Count;
  static constexpr int chunk_lanes = chunk_tokens / Count;

  float values[lane_tokens];

  template <class Value>
  TEGULA_DEVICE static LaneValues from(Value value) {
    LaneValues result;
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) result.values[i] = value(i);
    return result;
  }

  TEGULA_DEVICE float operator[](int i) const { return values[i]; }

  /// Stores `encode(first, second)` in the place of each two neighbours.
  template <class Encode>
  TEGULA_DEVICE void store(TokenValues target, Encode encode) const {
    const Shared first = target.at(lane_index() % chunk_lanes * lane_tokens);
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; i += 2) {
      store_shared(TokenValues{first}.at(i), encode(values[i], values[i + 1]));
    }
  }

  TEGULA_DEVICE void store(TokenValues target) const {
    store(target, [](float first, float second) { return FloatPair{first, second}; });
  }

  /// Zeros from `count` on.
  [[nodiscard]] TEGULA_DEVICE LaneValues cut(int count) const {
    return from([&](int i) { return std::bit_cast<float>(std::bit_cast<int>(values[i]) & ((i - count) >> 31)); });
  }

  /// For float16, divides the chunk's values by a scale that brings them below 1, and returns that scale.
  template <class T>
  TEGULA_DEVICE float normalize() {
    if constexpr (!needs_scaling<T>) return 1;
    float largest = 0;
    TEGULA_UNROLL
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    const float scale = scale_for<0>(reduce_lanes<chunk_lanes - 1>(largest, Max{}));
    *this = from([&](int i) { return values[i] * inverse_of_scale(scale); });
    return scale;
  }

  /// The last value of each stretch of `Tokens` tokens, for all the lanes that hold it.
  template <int Tokens>
  [[nodiscard]] TEGULA_DEVICE float last_of() const {
    return shuffle(values[lane_tokens - 1], lane_index() | (Tokens / lane_tokens - 1));
  }

  /// Running sums over the chunk.
  [[nodiscard]] TEGULA_DEVICE LaneValues summed() const {
    float sum = 0;
    const LaneValues own = from([&](int i) { return sum += values[i]; });
    const int place = lane_index() % chunk_lanes;
    TEGULA_UNROLL
    for (int distance = 1; distance < chunk_lanes; distance *= 2) {
      const float below = shuffle_up(sum, distance);
      if (place >= distance) sum += below;
    }
    const float before = shuffle_up(sum, 1);
    return from([&](int i) { return (place > 0 ? before : 0) + own[i]; });
  }
};

/// A lane's part of dt as it lies in memory. Nothing waits for the loads until it is widened.
template <int Count>
struct RawDt {
  static constexpr int lane_tokens = Count;

  uint32_t bits[lane_tokens] = {};

  TEGULA_DEVICE RawDt(const View<3>& dt, int64_t offset, int count) {
    const auto load = [&](const auto* element) {
      TEGULA_UNROLL
      for (int i = 0; i < lane_tokens; ++i, element += dt.strides[1]) {
        if (i < count) bits[i] = load_global(element);
      }
    };
    dt.dtype == DType::f32 ? load(dt.at<uint32_t>() + offset) : load(dt.at<uint16_t>() + offset);
  }
};

template <class Block>
class Weigher {
 public:
  TEGULA_DEVICE Weigher(const Block& block, int slab) : block_(block), chunks_(block), slab_(slab) {}

  TEGULA_DEVICE void run() {
    for (; chunks_.any(); chunks_.next_run()) weigh_run();
  }

 private:
  using T = typename Block::Element;

  // The output pass has few registers to spare, and gains by an early start. The summary pass needs the throughput.
  static constexpr int lane_tokens = Block::has_output ? 4 : 8;
  static constexpr int chunk_lanes = chunk_tokens / lane_tokens;
  static constexpr int weighing_batch = warp_size / chunk_lanes;
  using Values = LaneValues<lane_tokens>;

  // A group's last unit may lack this slab; its weights are then those of the slab before, and go unused.
  TEGULA_DEVICE void weigh_run() {
    const Problem& problem = block_.problem;
    const Unit unit = chunks_.command().unit();
    const int head = block_.schedule.head_of(unit.first_slab + std::min(slab_, unit.slabs - 1));
    const int token = chunks_.token + lane_index() * lane_tokens;
    int64_t offset = problem.dt.offset(unit.row, token, head);
    int count = chunks_.span.end - token;
    block_.await_inputs();
    RawDt<lane_tokens> raw(problem.dt, offset, count);
    const uint32_t a_bits = problem.A.load_bits(head);
    const float bias = problem.dt_bias.widen(problem.dt_bias ? problem.dt_bias.load_bits(head) : 0);
    const float a = problem.A.widen(a_bits);

    if ((chunks_.span.flags & Span::starts_from_pool) != 0 && slab_ < unit.slabs) {
      const int channel = block_.schedule.channel_of(unit.first_slab + slab_);
      PoolState::of(problem, problem.initial.states, chunks_.command().slots().initial, head, channel).prefetch();
    }

    constexpr int batch_tokens = weighing_batch * chunk_tokens;
    for (bool more = true; more; count -= batch_tokens) {
      const auto dt = Values::from([&](int i) { return problem.dt.widen(raw.bits[i]); });
      offset += batch_tokens * problem.dt.strides[1];
      if (chunks_.token + batch_tokens < chunks_.span.end)
        raw = RawDt<lane_tokens>(problem.dt, offset, count - batch_tokens);
      const auto step = Values::from([&](int i) { return problem.step_rule(dt[i] + bias); }).cut(count);
      const auto log_decay = Values::from([&](int i) { return log2_decay(step[i], a); }).cut(count).summed();

      // Places in the ring come free in order, but each phase of an mbarrier needs a wait before the next may begin.
      Cursor own{-1};
      for (int i = 0; more && i < weighing_batch; ++i) {
        Block::retired().wait_previous_turn(chunks_.weights);
        if (i == lane_index() / chunk_lanes) own = chunks_.weights;
        more = chunks_.next_chunk();
      }
      publish(own, step, log_decay);
    }
  }

  // Lanes past the run's end have no place in the ring.
  TEGULA_DEVICE void publish(Cursor at, Values step, Values log_decay) const {
    const bool has_place = at.stage >= 0;
    const int first_token = lane_index() % chunk_lanes * lane_tokens;
    const bool leads = has_place && first_token == 0;
    const Weights weights = Block::weights(at, slab_);
    const auto decayed = [&](float end) {
      return Values::from([&](int i) { return step[i] * power_of_two(end - log_decay[i]); });
    };

    const float total = log_decay.template last_of<chunk_tokens>();
    Values intake = decayed(total);
    const float intake_scale = intake.template normalize<T>();
    if (needs_scaling<T> && leads) store_shared(weights.intake_scale(), intake_scale);
    if (leads) store_shared(weights.total_decay(), power_of_two(total));
    if (has_place) {
      intake.store(weights.intake(), [](float first, float second) { return SplitFactor<T>::of(first, second); });
    }
    if constexpr (Block::has_output) {
      const float step_scale = step.template normalize<T>();
      const float square_end = log_decay.template last_of<mask_square>();
      if (needs_scaling<T> && leads) store_shared(weights.step_scale(), step_scale);
      if (has_place) {
        log_decay.store(weights.log_decay());
        if (!needs_scaling<T>) Values::from([&](int i) { return power_of_two(log_decay[i]); }).store(weights.decay());
        step.store(weights.step());
        decayed(square_end).store(weights.carried_step());
        if (first_token % mask_square == 0)
          SharedArray<float>{weights.square_ends()}.store(first_token / mask_square, square_end);
      }
    }
    sync_warp();
    if (leads) Block::weighed()[at].arrive();
  }

  const Block& block_;
  Chunks<Block> chunks_;
  int slab_;
};

}  // namespace tegula::ssd::sm90
