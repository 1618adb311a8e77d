// One warp's scan of some channels of a head, 32 tokens at a time. With d the steps, and c the running sum of log2
// decays from the chunk's start:
//
//   out[t][p] = 2^c[t] * (C state^T)[t][p] + D * x[t][p] + sum over s <= t of mask[t][s] * x[s][p]
//   mask[t][s] = (C B^T)[t][s] * 2^(c[t] - c[s]) * d[s]
//   state[p][n] = 2^c[31] * state[p][n] + sum over s of x[s][p] * d[s] * 2^(c[31] - c[s]) * B[s][n]
//
// The four warps of a block are in one group, and share B, C and C B^T. All else is a warp's own.
#pragma once

#include "ssd/portable_state.h"
#include "ssd/range.h"

namespace tegula::ssd::portable {

constexpr int chunk = 2 * square;
constexpr int warps = 4;
constexpr int block_threads = warps * tile::warp_size;

/// As many as keep the state within 128 registers of 32 lanes.
constexpr int strand_channels(int state_size) { return state_size <= 128 ? 32 : 16; }

/// Where things lie in a block's shared memory.
template <class T, int Size>
struct Layout {
  using GroupTile = tile::SharedTile<T, chunk, Size>;
  using OwnTile = tile::SharedTile<T, chunk, strand_channels(Size)>;
  static constexpr int square_bytes = square * square * sizeof(float);
  static constexpr int weight_bytes = 5 * chunk * sizeof(float);

  int stages;  ///< Of B and C: 1 or 2. x always has two, and z one.
  bool gated;

  [[nodiscard]] TEGULA_HOST_DEVICE int bytes() const { return own_start() + warps * own_tiles() * OwnTile::bytes; }

  /// Square (i, j) of C B^T.
  TEGULA_DEVICE static tile::Shared scores(int i, int j) { return tile::shared_memory() + (2 * i + j) * square_bytes; }
  TEGULA_DEVICE static tile::SharedArray<float> weights(int warp) { return {scores(2, 0) + warp * weight_bytes}; }
  TEGULA_DEVICE static GroupTile b_tile(int stage) { return {weights(warps).base + 2 * stage * GroupTile::bytes}; }
  TEGULA_DEVICE static GroupTile c_tile(int stage) { return {b_tile(stage).base + GroupTile::bytes}; }

  /// Tiles 0 and 1 hold x and then the output, and tile 2 holds z.
  [[nodiscard]] TEGULA_DEVICE OwnTile own(int warp, int index) const {
    return {tile::shared_memory() + own_start() + (index * warps + warp) * OwnTile::bytes};
  }

 private:
  [[nodiscard]] TEGULA_HOST_DEVICE int own_tiles() const { return gated ? 3 : 2; }
  [[nodiscard]] TEGULA_HOST_DEVICE int own_start() const {
    return warps * (square_bytes + weight_bytes) + 2 * stages * GroupTile::bytes;
  }
};

/// The power of two that values are divided by before they are rounded to T. `each(visit)` visits this lane's
/// values, which count in `unit`.
template <class T, class Each>
TEGULA_DEVICE float range_of(Each each, float unit = 1) {
  if constexpr (needs_scaling<T>) {
    float most = 0;
    each([&](Row, Column, float value) { most = fmaxf(most, fabsf(value)); });
    return scale_for<15>(tile::reduce_lanes(most, tile::Max{}) * unit);
  } else {
    return 1;
  }
}

template <class T, int Size>
class Strand {
 public:
  static constexpr int channels = strand_channels(Size);
  using OwnState = State<channels, Size>;

  struct Place {
    int row;
    int group;
    int head;
    int first_channel;  ///< Past the head's end in a warp that has nothing to do but its share of the block's work.
  };

  /// `handed` has a state for each of the strand's windows.
  TEGULA_DEVICE Strand(const Problem& problem, Layout<T, Size> layout, int warp, Place place, float* handed)
      : p_(problem), layout_(layout), warp_(warp), place_(place), handed_(handed) {
    const int lane = tile::lane_index();
    const bool has_skip = p_.D && lane < own_channels();
    a_ = p_.A.load(place.head);
    bias_ = p_.dt_bias ? p_.dt_bias.load(place.head) : 0.0F;
    if (lane < channels) skips().store(lane, has_skip ? p_.D.load(place.head, place.first_channel + lane) : 0.0F);
    if (lane == 0) {
      starts().store(of_x, p_.x.offset(place.row, 0, place.head, place.first_channel));
      starts().store(of_z, p_.z.offset(place.row, 0, place.head, place.first_channel));
      starts().store(of_out, p_.out.offset(place.row, 0, place.head, place.first_channel));
      starts().store(of_B, p_.B.offset(place.row, 0, place.group));
      starts().store(of_C, p_.C.offset(place.row, 0, place.group));
      starts().store(of_dt, p_.dt.offset(place.row, 0, place.head));
    }
  }

  TEGULA_DEVICE void read_pool(int slot) {
    state_.clear();
    if (slot != no_slot) state_.read(in_pool(p_.initial, slot), p_.initial.states.dtype);
  }

  TEGULA_DEVICE void write_pool(const Pool& pool, int slot) { state_.write(in_pool(pool, slot), pool.states.dtype); }

  TEGULA_DEVICE void hand_on(int window) { state_.hand_on(handed_ + int64_t{window} * OwnState::floats); }

  TEGULA_DEVICE void take_over(int first, int end, const Handover* handovers) {
    state_.clear();
    TEGULA_NO_UNROLL
    for (int window = first; window < end; ++window) {
      const float decay = window == first ? 0.0F : power_of_two(tile::load_global(handovers + window).log2_decay);
      state_.decay_and_add(decay, handed_ + int64_t{window} * OwnState::floats);
    }
  }

  /// All warps of the block call this together.
  TEGULA_DEVICE float advance(int begin, int end, bool with_output) {
    if (begin == end) return 0;
    return with_output ? run_chunks<true>(begin, end) : run_chunks<false>(begin, end);
  }

 private:
  using Tiles = Layout<T, Size>;
  using GroupTile = typename Tiles::GroupTile;
  using OwnTile = typename Tiles::OwnTile;
  using Part = typename OwnState::Part;
  using Square = tile::Accumulator<square, square>;
  using SquareFactor = tile::Operand<T, square, square>;
  using Half = tile::Accumulator<square, channels>;  ///< Of a chunk's output.

  struct Token {
    float step;
    float sum;    ///< c
    float total;  ///< c at the chunk's end.
  };

  enum Start : uint8_t { of_x, of_z, of_out, of_B, of_C, of_dt };

  // Copies go in groups. Each chunk commits its own z, then the next x, and later B and C for `stages` chunks on.
  template <bool WithOutput>
  TEGULA_DEVICE float run_chunks(int begin, int end) {
    tile::sync_warp();
    uint32_t dt = load_dt(begin, end);
    fetch(layout_.own(warp_, 0), window(p_.x, of_x, begin, end));
    TEGULA_NO_UNROLL
    for (int stage = 0; stage < layout_.stages; ++stage) fetch_group<WithOutput>(stage, begin + stage * chunk, end);

    float log2_decay = 0;
    float unit = 1;  // What the state's registers must be multiplied by.
    TEGULA_NO_UNROLL
    for (int first = begin, turn = 0; first < end; first += chunk, turn ^= 1) {
      const int stage = turn & (layout_.stages - 1);
      const OwnTile x = layout_.own(warp_, turn);
      layout_.stages == 2 ? tile::wait_copies<1>() : tile::wait_copies<0>();
      tile::sync_block();
      if (WithOutput && p_.z) fetch(layout_.own(warp_, 2), window(p_.z, of_z, first, end));
      tile::commit_copies();
      if (end - first > chunk) fetch(layout_.own(warp_, turn ^ 1), window(p_.x, of_x, first + chunk, end));
      tile::commit_copies();
      const float own_dt = p_.dt.widen(dt);
      dt = load_dt(first + chunk, end);

      // The weights are stored last, so that the products before them need not wait for their chain of shuffles.
      const Token token = weigh(own_dt, end - first);
      log2_decay += token.total;
      Half out[2] = {};
      float out_unit = 1;
      if constexpr (WithOutput) {
        out_unit = read_state(out, stage, unit);
        share_scores(stage);
      }
      share_weights(token);
      unit = update_state(x, Tiles::b_tile(stage), power_of_two(token.total) * unit);
      tile::sync_block();
      fetch_group<WithOutput>(stage, first + layout_.stages * chunk, end);
      if constexpr (WithOutput) finish(out, out_unit, x, first, end);
    }
    if constexpr (needs_scaling<T>) state_.scale(unit);
    return log2_decay;
  }

  [[nodiscard]] TEGULA_DEVICE int own_channels() const { return smaller(p_.head_dim - place_.first_channel, channels); }

  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> steps() const { return Tiles::weights(warp_); }
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> sums() const { return steps().from(chunk); }  ///< c
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> intakes() const { return steps().from(2 * chunk); }
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> skips() const { return steps().from(3 * chunk); }  ///< D

  /// The offset of the strand's first token in each tensor. Registers have no room for these.
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<int64_t> starts() const { return {steps().at(4 * chunk)}; }

  [[nodiscard]] TEGULA_DEVICE tile::Window<std::byte> in_pool(const Pool& pool, int slot) const {
    const View<4>& states = pool.states;
    const int64_t offset = states.offset(slot, place_.head, place_.first_channel);
    return {states.at<std::byte>() + offset * (states.dtype == DType::f32 ? 4 : 2), states.strides[2], own_channels(),
            p_.state};
  }

  [[nodiscard]] TEGULA_DEVICE tile::Window<T> window(const View<4>& view, Start start, int first, int end) const {
    return {view.at<T>(0, first) + starts().load(start), view.strides[1], end - first,
            start == of_B || start == of_C ? p_.state : own_channels()};
  }

  TEGULA_DEVICE void fetch(OwnTile target, tile::Window<T> source) const {
    tile::load_async<tile::warp_size>(target, source, tile::lane_index());
  }

  template <bool WithOutput>
  TEGULA_DEVICE void fetch_group(int stage, int first, int end) const {
    const int thread = tile::thread_index();
    if (first < end) {
      tile::load_async<block_threads>(Tiles::b_tile(stage), window(p_.B, of_B, first, end), thread);
      if constexpr (WithOutput)
        tile::load_async<block_threads>(Tiles::c_tile(stage), window(p_.C, of_C, first, end), thread);
    }
    tile::commit_copies();
  }

  /// Lanes past the chunk's end get its last token's bits, so that there is no branch.
  [[nodiscard]] TEGULA_DEVICE uint32_t load_dt(int first, int end) const {
    const int64_t offset = starts().load(of_dt) + p_.dt.offset(0, smaller(first + tile::lane_index() % chunk, end - 1));
    return p_.dt.dtype == DType::f32 ? tile::load_global(p_.dt.at<uint32_t>() + offset)
                                     : tile::load_global(p_.dt.at<uint16_t>() + offset);
  }

  /// A lane for each token. Those past `count` have no step, and so no decay.
  [[nodiscard]] TEGULA_DEVICE Token weigh(float dt, int count) const {
    const bool exists = tile::lane_index() < count;
    const float step = p_.step_rule(dt + bias_);
    const float sum = tile::prefix_sum(exists ? log2_decay(step, a_) : 0.0F);
    return {exists ? step : 0.0F, sum, tile::shuffle(sum, chunk - 1)};
  }

  TEGULA_DEVICE void share_weights(Token token) const {
    if (const int t = tile::lane_index(); t < chunk) {
      steps().store(t, token.step);
      sums().store(t, token.sum);
      intakes().store(t, token.step * power_of_two(token.total - token.sum));
    }
    tile::sync_warp();
  }

  /// Each warp works out one square of C B^T. One of them is not needed, but a branch would save no time.
  TEGULA_DEVICE void share_scores(int stage) const {
    const int i = warp_ / 2;
    const int j = warp_ % 2;
    Square scores{};
    TEGULA_UNROLL
    for (int n = 0; n < Size; n += square) {
      SquareFactor c;
      SquareFactor b;
      load(c, Tiles::c_tile(stage).template part<square, Size>(square * i, 0), 0, n);
      load_right(b, Tiles::b_tile(stage).template part<square, Size>(square * j, 0), 0, n);
      mma(scores, c, b);
    }
    stash(Tiles::scores(i, j), scores);
  }

  /// out = C state^T, in the unit that is returned.
  TEGULA_DEVICE float read_state(Half (&out)[2], int stage, float unit) {
    const float range =
        range_of<T>([&](auto visit) { state_.for_each_part([&](Part& part, int) { for_each(part, visit); }); }, unit);
    const float factor = needs_scaling<T> ? unit * inverse_of_scale(range) : 1;
    state_.for_each_part([&](Part& part, int n) {
      tile::Operand<T, channels, square> rounded;
      generate(rounded, [&](Row row, Column column) { return part(row, column) * factor; });
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) {
        SquareFactor c;
        load(c, Tiles::c_tile(stage), square * i, n);
        mma(out[i], c, rounded);
      }
    });
    return range;
  }

  /// Multiplies the state's registers by `decay`, and adds the chunk's tokens. Gives the registers' new unit.
  TEGULA_DEVICE float update_state(OwnTile x, GroupTile B, float decay) {
    tile::Operand<T, channels, chunk> inputs;
    tile::PerColumn<chunk> intake;
    tile::Accumulator<channels, chunk> weighted;
    load(inputs, transposed(x));
    load(intake, intakes());
    for_each(weighted, [&](Row p, Column s, float& value) { value = inputs(p, s) * intake[s]; });
    const float unit = range_of<T>([&](auto visit) { for_each(weighted, visit); });
    const float inverse = needs_scaling<T> ? inverse_of_scale(unit) : 1;
    generate(inputs, [&](Row p, Column s) { return weighted(p, s) * inverse; });
    decay *= inverse;
    state_.for_each_part([&](Part& part, int n) {
      tile::Operand<T, square, chunk> b;
      load_right(b, transposed(B), n, 0);
      for_each(part, [&](Row, Column, float& value) { value *= decay; });
      mma(part, inputs, b);
    });
    return unit;
  }

  /// Square (i, j) of the mask.
  [[nodiscard]] TEGULA_DEVICE Square mask(int i, int j) const {
    Square scores;
    tile::PerRow<square> later;
    tile::PerColumn<square> earlier;
    tile::PerColumn<square> step;
    unstash(scores, Tiles::scores(i, j));
    load(later, sums().from(square * i));
    load(earlier, sums().from(square * j));
    load(step, steps().from(square * j));
    for_each(scores, [&](Row t, Column s, float& value) {
      const float weight = value * step[s] * power_of_two(later[t] - earlier[s]);
      value = j < i || s <= t ? weight : 0.0F;
    });
    return scores;
  }

  /// Turns half i of C state^T into the output before its gate.
  TEGULA_DEVICE void add_own_tokens(Half& out, float out_unit, OwnTile x, int i) const {
    Square masks[2] = {mask(i, 0), i == 1 ? mask(1, 1) : Square{}};
    const float unit = range_of<T>([&](auto visit) {
      for_each(masks[0], visit);
      for_each(masks[1], visit);
    });
    const float inverse = needs_scaling<T> ? inverse_of_scale(unit) : 1;

    tile::PerRow<square> decay;
    tile::PerColumn<channels> skip;
    tile::Operand<T, square, channels> inputs;
    load(decay, sums().from(square * i));
    load(skip, skips());
    load(inputs, x, square * i, 0);
    for_each(decay, [&](Row, float& value) { value = power_of_two(value) * out_unit * inverse; });
    for_each(out, [&](Row t, Column p, float& value) { value = value * decay[t] + skip[p] * inverse * inputs(t, p); });
    TEGULA_UNROLL
    for (int j = 0; j <= i; ++j) {
      SquareFactor weights;
      tile::Operand<T, channels, square> earlier;
      generate(weights, [&](Row t, Column s) { return masks[j](t, s) * inverse; });
      load_right(earlier, transposed(x), 0, square * j);
      mma(out, weights, earlier);
    }
    for_each(out, [&](Row, Column, float& value) { value *= unit; });
  }

  /// The output leaves through x's tile, so that it is written in whole sectors.
  TEGULA_DEVICE void finish(Half (&out)[2], float out_unit, OwnTile x, int first, int end) const {
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) add_own_tokens(out[i], out_unit, x, i);
    tile::Operand<T, square, channels> half;
    if (p_.z) {
      tile::wait_copies<2>();
      tile::sync_warp();
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) {
        load(half, layout_.own(warp_, 2), square * i, 0);
        for_each(out[i], [&](Row t, Column p, float& value) { value *= silu(half(t, p)); });
      }
    }
    tile::sync_warp();
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) {
      convert(half, out[i]);
      store(x, half, square * i, 0);
    }
    tile::sync_warp();
    tile::store<tile::warp_size>(window(p_.out, of_out, first, end), x, tile::lane_index());
  }

  const Problem& p_;
  Tiles layout_;
  int warp_;
  Place place_;
  float* handed_;
  float a_;
  float bias_;
  OwnState state_;
};

}  // namespace tegula::ssd::portable
