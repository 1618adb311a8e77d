// One warp's scan of some channels of a head: what it copies when, and where it meets the block's other warps. They
// share B, C, and each head's weights and mask, with one barrier a chunk.
#pragma once

#include "tegula/tile/whole_pieces.h"

#include "ssd/portable_chunk.h"
#include "ssd/windows.h"

namespace tegula::ssd::portable {

template <class T, int Size, int Channels>
class Strand {
 public:
  using Tiles = Layout<T, Size, Channels>;
  using OwnState = State<Channels, Size>;

  struct Place {
    int row;
    int group;
    int first_head;  ///< Of the block.
    int head;
    int first_channel;  ///< Past the head's end in a warp that has nothing to do but its share of the block's work.
  };

  /// `handed` has a state for each of the strand's windows.
  TEGULA_DEVICE Strand(const Problem& problem, Tiles layout, int warp, Place place, float* handed)
      : p_(problem), layout_(layout), warp_(warp), place_(place), handed_(handed) {
    if (tile::lane_index() == 0) {
      const auto starts = notes().starts();
      starts.store(Notes::of_x, p_.x.offset(place.row, 0, place.head, place.first_channel));
      starts.store(Notes::of_z, p_.z.offset(place.row, 0, place.head, place.first_channel));
      starts.store(Notes::of_out, p_.out.offset(place.row, 0, place.head, place.first_channel));
      starts.store(Notes::of_B, p_.B.offset(place.row, 0, place.group));
      starts.store(Notes::of_C, p_.C.offset(place.row, 0, place.group));
      starts.store(Notes::of_dt, p_.dt.offset(place.row, 0, weighed_head()));
    }
    tile::sync_warp();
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
  /// Weights are written for this many tokens at once, to one half of their rings.
  static constexpr int batch = Weights::tokens / 2;

  // A chunk's barrier publishes its masks, and the next chunk's B, C and weights. Copies past the end bring zeros.
  template <bool WithOutput>
  TEGULA_DEVICE float run_chunks(int begin, int end) {
    Weigher weigher;
    load_dt(weigher, begin, end);
    TEGULA_NO_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      if (turn < layout_.stages) fetch_group<WithOutput>(turn * layout_.after(0), begin + turn * chunk, end);
      fetch_x(turn, begin + turn * chunk, end);
    }
    fetch_z<WithOutput>(begin, end);
    note_constants();
    weigh(weigher, 0, begin, end);
    meet();

    float log2_decay = 0;
    float unit = 1;
    int stage = 0;
    TEGULA_NO_UNROLL
    for (int first = begin; first < end; first += chunk) {
      const auto done = static_cast<unsigned>(first - begin);
      Chunk<T, Size, Channels> own(layout_, warp_, head_in_block(), done, stage);
      log2_decay += own.log2_decay();
      own.template start<WithOutput>(state_, unit);
      meet();
      fetch_group<WithOutput>(stage, first + layout_.stages * chunk, end);
      stage = layout_.after(stage);
      if constexpr (WithOutput) {
        const auto out = own.finish();
        tile::sync_warp();
        tile::store_pieces<tile::warp_size>(window(p_.out, Notes::of_out, first, end), out, tile::lane_index());
        tile::sync_warp();
      }
      fetch_x(own.turn(), first + 2 * chunk, end);
      fetch_z<WithOutput>(first + chunk, end);
      if (done % batch == batch - 2 * chunk) weigh(weigher, done + 2 * chunk, first + 2 * chunk, end);
      if (layout_.stages == 1) meet();
    }
    meet();
    if constexpr (needs_scaling<T>) state_.scale(unit);
    return log2_decay;
  }

  TEGULA_DEVICE static void meet() {
    tile::commit_copies();
    tile::wait_copies();
    tile::sync_block();
  }

  [[nodiscard]] TEGULA_DEVICE Notes notes() const { return Tiles::notes(warp_); }
  [[nodiscard]] TEGULA_DEVICE int own_channels() const { return smaller(p_.head_dim - place_.first_channel, Channels); }

  [[nodiscard]] TEGULA_DEVICE int head_in_block() const {
    return Tiles::heads == 1 ? 0 : place_.head - place_.first_head;
  }

  // Each run does this again, so that the wait for these loads is the wait for its first tokens.
  TEGULA_DEVICE void note_constants() const {
    const int lane = tile::lane_index();
    const bool has_skip = p_.D && lane < own_channels();
    const uint32_t skip = has_skip ? p_.D.load_bits(place_.head, place_.first_channel + lane) : 0;
    const uint32_t a = p_.A.load_bits(weighed_head());
    const uint32_t bias = p_.dt_bias ? p_.dt_bias.load_bits(weighed_head()) : 0;
    if (lane < Channels) notes().skips.store(lane, p_.D.widen(skip));
    if (lane < 2) notes().rates().store(lane, lane == 0 ? p_.A.widen(a) : p_.dt_bias.widen(bias));
    tile::sync_warp();
  }

  // Two warps share a head's batch.
  [[nodiscard]] TEGULA_DEVICE int weighed_head() const {
    return smaller(place_.first_head + (warp_ >> 1), p_.heads - 1);
  }
  [[nodiscard]] TEGULA_DEVICE int weighed_from() const { return (warp_ & 1) * Weigher::tokens; }

  TEGULA_DEVICE void load_dt(Weigher& weigher, int first, int end) const {
    weigher.load(p_.dt, notes().starts().load(Notes::of_dt), first + weighed_from(), end);
  }

  /// Writes the batch from token `first` on, which is the run's token `done`, and loads dt for the next.
  TEGULA_DEVICE void weigh(Weigher& weigher, unsigned done, int first, int end) const {
    if (Tiles::heads == 1 && warp_ >= 2) return;
    weigher.write(Tiles::weights(warp_ >> 1).from(done + weighed_from()), p_, notes().rates().load(0),
                  notes().rates().load(1), end - first - weighed_from());
    load_dt(weigher, first + batch, end);
  }

  [[nodiscard]] TEGULA_DEVICE tile::Window<std::byte> in_pool(const Pool& pool, int slot) const {
    const View<4>& states = pool.states;
    const int64_t offset = states.offset(slot, place_.head, place_.first_channel);
    return {states.at<std::byte>() + offset * (states.dtype == DType::f32 ? 4 : 2), states.strides[2], own_channels(),
            p_.state};
  }

  [[nodiscard]] TEGULA_DEVICE tile::Window<T> window(const View<4>& view, Notes::Start start, int first,
                                                     int end) const {
    return {view.at<T>(0, static_cast<unsigned>(first)) + notes().starts().load(start), view.strides[1], end - first,
            start == Notes::of_B || start == Notes::of_C ? p_.state : own_channels()};
  }

  TEGULA_DEVICE void fetch_x(int turn, int first, int end) const {
    tile::load_pieces_async<tile::warp_size>(Tiles::x_tile(warp_, turn), window(p_.x, Notes::of_x, first, end),
                                             tile::lane_index());
  }

  template <bool WithOutput>
  TEGULA_DEVICE void fetch_z(int first, int end) const {
    if (!WithOutput || !layout_.gated) return;
    tile::load_pieces_async<tile::warp_size>(layout_.z_tile(warp_), window(p_.z, Notes::of_z, first, end),
                                             tile::lane_index());
  }

  template <bool WithOutput>
  TEGULA_DEVICE void fetch_group(int stage, int first, int end) const {
    const int thread = tile::thread_index();
    tile::load_pieces_async<block_threads>(Tiles::b_tile(stage), window(p_.B, Notes::of_B, first, end), thread);
    if constexpr (WithOutput) {
      tile::load_pieces_async<block_threads>(Tiles::c_tile(stage), window(p_.C, Notes::of_C, first, end), thread);
    }
  }

  const Problem& p_;
  Tiles layout_;
  int warp_;
  Place place_;
  float* handed_;
  OwnState state_;
};

}  // namespace tegula::ssd::portable
