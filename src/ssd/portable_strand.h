// One warp's scan of some channels of a head, 32 tokens at a time. With d the steps, and c the running sum of log2
// decays from the chunk's start:
//
//   out[t][p] = 2^c[t] * (C state^T)[t][p] + D * x[t][p] + sum over s <= t of mask[t][s] * x[s][p]
//   mask[t][s] = (C B^T)[t][s] * 2^(c[t] - c[s]) * d[s]
//   state[p][n] = 2^c[31] * state[p][n] + sum over s of x[s][p] * d[s] * 2^(c[31] - c[s]) * B[s][n]
//
// The four warps of a block are in one group, and share B, C and C B^T. All else is a warp's own.
#pragma once

#include "tegula/tile/whole_pieces.h"

#include "ssd/portable_state.h"
#include "ssd/range.h"
#include "ssd/windows.h"

namespace tegula::ssd::portable {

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
  static constexpr int note_bytes = Weights::bytes + 256;

  int stages;  ///< Of B and C: 1 or 2. x always has two, and z one.
  bool gated;

  [[nodiscard]] TEGULA_HOST_DEVICE int bytes() const { return z_start() + (gated ? warps * OwnTile::bytes : 0); }

  /// Square (i, j) of C B^T.
  TEGULA_DEVICE static tile::Shared scores(int i, int j) { return tile::shared_memory() + (2 * i + j) * square_bytes; }

  /// A warp's weights, then its values of D and its offsets.
  TEGULA_DEVICE static tile::Shared notes(int warp) { return scores(2, 0) + warp * note_bytes; }

  /// The output replaces x here.
  TEGULA_DEVICE static OwnTile x_tile(int warp, int turn) {
    return {tile::shared_memory() + x_start + (2 * warp + turn) * OwnTile::bytes};
  }
  TEGULA_DEVICE static GroupTile b_tile(int stage) {
    return {tile::shared_memory() + b_start + 2 * stage * GroupTile::bytes};
  }
  TEGULA_DEVICE static GroupTile c_tile(int stage) { return {b_tile(stage).base + GroupTile::bytes}; }
  [[nodiscard]] TEGULA_DEVICE OwnTile z_tile(int warp) const {
    return {tile::shared_memory() + z_start() + warp * OwnTile::bytes};
  }

 private:
  static constexpr int x_start = warps * (square_bytes + note_bytes);
  static constexpr int b_start = x_start + 2 * warps * OwnTile::bytes;

  [[nodiscard]] TEGULA_HOST_DEVICE int z_start() const { return b_start + 2 * stages * GroupTile::bytes; }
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
    if (lane < channels) skips().store(lane, has_skip ? p_.D.load(place.head, place.first_channel + lane) : 0.0F);
    if (lane == 0) {
      starts().store(of_x, p_.x.offset(place.row, 0, place.head, place.first_channel));
      starts().store(of_z, p_.z.offset(place.row, 0, place.head, place.first_channel));
      starts().store(of_out, p_.out.offset(place.row, 0, place.head, place.first_channel));
      starts().store(of_B, p_.B.offset(place.row, 0, place.group));
      starts().store(of_C, p_.C.offset(place.row, 0, place.group));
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
    // All lanes agree already. This tells the compiler, which then counts in the warp's shared registers.
    begin = tile::shuffle(begin, 0);
    end = tile::shuffle(end, 0);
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

  using Weighted = tile::Operand<T, channels, chunk>;

  enum Start : uint8_t { of_x, of_z, of_out, of_B, of_C };

  template <bool WithOutput>
  TEGULA_DEVICE float run_chunks(int begin, int end) {
    tile::sync_block();
    fetch(Tiles::x_tile(warp_, 0), window(p_.x, of_x, begin, end));
    if (layout_.stages == 2) fetch_group<WithOutput>(0, begin, end);
    tile::commit_copies();

    float log2_decay = 0;
    float unit = 1;  // What the state's registers must be multiplied by.
    TEGULA_NO_UNROLL
    for (int first = begin; first < end; first += chunk) {
      const auto done = static_cast<unsigned>(first - begin);
      const int turn = done / chunk % 2;
      const int stage = turn & (layout_.stages - 1);
      if (done % Weights::tokens == 0) all_weights().fill(p_, place_.row, place_.head, first, end);
      await_chunk<WithOutput>(turn, first, end);

      const OwnTile x = Tiles::x_tile(warp_, turn);
      const Weights weights = all_weights().from(done % Weights::tokens);
      const float chunk_decay = weights.sums().load(chunk - 1);
      log2_decay += chunk_decay;
      Weighted weighted;
      const float old_unit = unit;
      unit = weigh(weighted, x, weights);
      const float factor = power_of_two(chunk_decay) * old_unit * inverse(unit);
      if constexpr (WithOutput) {
        Half out[2] = {};
        const float out_unit = read_and_scale_state(out, stage, old_unit, factor);
        tile::sync_block();
        TEGULA_UNROLL
        for (int i = 0; i < 2; ++i) {
          add_own_tokens(out[i], out_unit, x, weights, i);
          add_to_state(weighted, stage, i);
        }
        write_output(out, x, first, end);
      } else {
        state_.scale(factor);
        add_to_state(weighted, stage, 0);
        add_to_state(weighted, stage, 1);
      }
    }
    tile::wait_copies();  // The last chunk has fetched zeros.
    if constexpr (needs_scaling<T>) state_.scale(unit);
    return log2_decay;
  }

  /// Waits for a chunk's x, B and C, and starts three groups of copies: B and C, the chunk's own z, and the next x.
  /// With one stage, B and C are this chunk's, and are waited for too.
  template <bool WithOutput>
  TEGULA_DEVICE void await_chunk(int turn, int first, int end) const {
    const int ahead = layout_.stages - 1;
    tile::wait_copies();
    tile::sync_block();
    fetch_group<WithOutput>((turn ^ 1) & ahead, first + ahead * chunk, end);
    tile::commit_copies();
    if (WithOutput && p_.z) fetch(layout_.z_tile(warp_), window(p_.z, of_z, first, end));
    tile::commit_copies();
    fetch(Tiles::x_tile(warp_, turn ^ 1), window(p_.x, of_x, first + chunk, end));
    tile::commit_copies();
    if (ahead == 0) {
      tile::wait_copies<2>();
      tile::sync_block();
    }
  }

  template <class Tile>
  TEGULA_DEVICE static auto half_of(Tile tokens, int half) {
    return tokens.template part<square, Tile::columns>(square * half, 0);
  }

  TEGULA_DEVICE static float inverse(float unit) { return needs_scaling<T> ? inverse_of_scale(unit) : 1; }

  [[nodiscard]] TEGULA_DEVICE int own_channels() const { return smaller(p_.head_dim - place_.first_channel, channels); }

  [[nodiscard]] TEGULA_DEVICE Weights all_weights() const { return {Tiles::notes(warp_)}; }
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<float> skips() const { return {Tiles::notes(warp_) + Weights::bytes}; }

  /// The offset of the strand's first token in each tensor. Registers have no room for these.
  [[nodiscard]] TEGULA_DEVICE tile::SharedArray<int64_t> starts() const { return {skips().at(channels)}; }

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
    tile::load_pieces_async<tile::warp_size>(target, source, tile::lane_index());
  }

  template <bool WithOutput>
  TEGULA_DEVICE void fetch_group(int stage, int first, int end) const {
    const int thread = tile::thread_index();
    tile::load_pieces_async<block_threads>(Tiles::b_tile(stage), window(p_.B, of_B, first, end), thread);
    if constexpr (WithOutput) {
      tile::load_pieces_async<block_threads>(Tiles::c_tile(stage), window(p_.C, of_C, first, end), thread);
    }
  }

  /// Each token's x times its intake, in the unit that is returned.
  TEGULA_DEVICE float weigh(Weighted& weighted, OwnTile x, Weights weights) const {
    tile::PerColumn<chunk> intake;
    tile::Accumulator<channels, chunk> exact;
    load(weighted, transposed(x));
    load(intake, weights.intakes());
    for_each(exact, [&](Row p, Column s, float& value) { value = weighted(p, s) * intake[s]; });
    const float unit = range_of<T>([&](auto visit) { for_each(exact, visit); });
    generate(weighted, [&](Row p, Column s) { return exact(p, s) * inverse(unit); });
    return unit;
  }

  /// out = C state^T, in the unit that is returned; and multiplies the state's registers by `factor`. On the way, each
  /// warp works out one square of C B^T. One of those is not needed, but a branch would save no time.
  TEGULA_DEVICE float read_and_scale_state(Half (&out)[2], int stage, float unit, float factor) {
    const float out_unit =
        range_of<T>([&](auto visit) { state_.for_each_part([&](Part& part, int) { for_each(part, visit); }); }, unit);
    const float to_out_unit = needs_scaling<T> ? unit * inverse(out_unit) : 1;
    const GroupTile C = Tiles::c_tile(stage);
    const int later = warp_ / 2;
    const int earlier = warp_ % 2;
    Square scores{};
    state_.for_each_part([&](Part& part, int n) {
      SquareFactor c[3];
      SquareFactor b;
      load(c[0], C, 0, n);
      load(c[1], half_of(C, 1), 0, n);
      load(c[2], half_of(C, later), 0, n);
      load_right(b, half_of(Tiles::b_tile(stage), earlier), 0, n);
      tile::Operand<T, channels, square> rounded;
      generate(rounded, [&](Row row, Column column) { return part(row, column) * to_out_unit; });
      for_each(part, [&](Row, Column, float& value) { value *= factor; });
      mma(out[0], c[0], rounded);
      mma(out[1], c[1], rounded);
      mma(scores, c[2], b);
    });
    stash(Tiles::scores(later, earlier), scores);
    return out_unit;
  }

  /// Adds the chunk's tokens to half of the state's columns. Between the halves there is other work, which hides
  /// under these products.
  TEGULA_DEVICE void add_to_state(const Weighted& weighted, int stage, int half) {
    state_.for_each_part([&](Part& part, int n) {
      if (n / (Size / 2) != half) return;
      tile::Operand<T, square, chunk> b;
      load_right(b, transposed(Tiles::b_tile(stage)), n, 0);
      mma(part, weighted, b);
    });
  }

  /// Square (i, j) of the mask.
  TEGULA_DEVICE static Square mask(Weights weights, int i, int j) {
    Square scores;
    tile::PerRow<square> later;
    tile::PerColumn<square> earlier;
    tile::PerColumn<square> step;
    unstash(scores, Tiles::scores(i, j));
    load(later, weights.sums().from(square * i));
    load(earlier, weights.sums().from(square * j));
    load(step, weights.steps.from(square * j));
    for_each(scores, [&](Row t, Column s, float& value) {
      const float weight = value * step[s] * power_of_two(later[t] - earlier[s]);
      value = j < i || s <= t ? weight : 0.0F;
    });
    return scores;
  }

  /// Turns half i of C state^T into the output before its gate.
  TEGULA_DEVICE void add_own_tokens(Half& out, float out_unit, OwnTile x, Weights weights, int i) const {
    Square masks[2] = {mask(weights, i, 0), i == 1 ? mask(weights, 1, 1) : Square{}};
    const float unit = range_of<T>([&](auto visit) {
      for_each(masks[0], visit);
      for_each(masks[1], visit);
    });

    tile::PerRow<square> decay;
    tile::PerColumn<channels> skip;
    tile::Operand<T, square, channels> inputs;
    load(decay, weights.sums().from(square * i));
    load(skip, skips());
    load(inputs, half_of(x, i));
    for_each(decay, [&](Row, float& value) { value = power_of_two(value) * out_unit * inverse(unit); });
    for_each(out,
             [&](Row t, Column p, float& value) { value = value * decay[t] + skip[p] * inverse(unit) * inputs(t, p); });
    TEGULA_UNROLL
    for (int j = 0; j <= i; ++j) {
      SquareFactor rounded;
      tile::Operand<T, channels, square> earlier;
      generate(rounded, [&](Row t, Column s) { return masks[j](t, s) * inverse(unit); });
      load_right(earlier, transposed(x), 0, square * j);
      mma(out, rounded, earlier);
    }
    for_each(out, [&](Row, Column, float& value) { value *= unit; });
  }

  /// The output leaves through x's tile, so that it is written in whole sectors.
  TEGULA_DEVICE void write_output(Half (&out)[2], OwnTile x, int first, int end) const {
    tile::Operand<T, square, channels> half;
    if (p_.z) {
      tile::wait_copies<1>();
      tile::sync_warp();
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) {
        load(half, half_of(layout_.z_tile(warp_), i));
        for_each(out[i], [&](Row t, Column p, float& value) { value *= silu(half(t, p)); });
      }
    }
    tile::sync_warp();
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) {
      convert(half, out[i]);
      store(half_of(x, i), half);
    }
    tile::sync_warp();
    tile::store_pieces<tile::warp_size>(window(p_.out, of_out, first, end), x, tile::lane_index());
  }

  const Problem& p_;
  Tiles layout_;
  int warp_;
  Place place_;
  float* handed_;
  OwnState state_;
};

}  // namespace tegula::ssd::portable
