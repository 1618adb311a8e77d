// The two warps of a strand of the portable scan, as `scan_window` wants them. Both go through the same runs: one takes
// the state through their chunks, and the other feeds it. All warps of a block call `advance` together.
#pragma once

#include "ssd/portable_chunk.h"
#include "ssd/portable_feed.h"
#include "ssd/windows.h"

namespace tegula::ssd::portable {

template <class T, int Size, int Channels>
class Holder {
 public:
  using Tiles = Layout<T, Size, Channels>;
  using OwnState = State<Channels, Size>;

  /// `handed` has a state for each of the strand's windows.
  TEGULA_DEVICE Holder(const Problem& problem, Tiles layout, Place place, float* handed)
      : p_(problem), layout_(layout), place_(place), handed_(handed) {}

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

  TEGULA_DEVICE float advance(int begin, int end, bool with_output) {
    // All lanes agree already. This tells the compiler, which then counts in the warp's shared registers.
    const int length = tile::shuffle(end - begin, 0);
    if (length == 0) return 0;
    return with_output ? run_chunks<true>(length) : run_chunks<false>(length);
  }

 private:
  template <bool WithOutput>
  TEGULA_DEVICE float run_chunks(int length) {
    Chunk<T, Size, Channels> own(layout_, place_.strand, Tiles::heads == 1 ? 0 : place_.head - place_.first_head);
    float log2_decay = 0;
    float unit = 1;
    sync_strands();
    if constexpr (WithOutput) own.look_ahead({});
    TEGULA_NO_UNROLL
    for (Moment now{}; static_cast<int>(now.done) < length; now = now.next()) {
      if constexpr (WithOutput) {
        own.read_state(now, state_, unit);
      } else {
        own.load_x(now);
      }
      log2_decay += own.template update_state<span<T, WithOutput>>(now, state_, unit);
      sync_strands();
      if (layout_.stages == 1) sync_strands();
      if constexpr (WithOutput) {
        own.add_own_tokens(now);
        own.look_ahead(now.next());
        if (p_.z) own.gate(now);
        own.round_output(now);
      }
    }
    sync_strands();
    if constexpr (needs_scaling<T>) state_.scale(unit);
    return log2_decay;
  }

  [[nodiscard]] TEGULA_DEVICE tile::Window<std::byte> in_pool(const Pool& pool, int slot) const {
    const View<4>& states = pool.states;
    const int64_t offset = states.offset(slot, place_.head, place_.first_channel);
    return {states.at<std::byte>() + offset * (states.dtype == DType::f32 ? 4 : 2), states.strides[2], place_.channels,
            p_.state};
  }

  const Problem& p_;
  Tiles layout_;
  Place place_;
  float* handed_;
  OwnState state_;
};

/// It has no state.
template <class T, int Size, int Channels>
struct Feeder {
  const Problem& problem;
  Layout<T, Size, Channels> layout;
  Place place;

  TEGULA_DEVICE void read_pool(int /*slot*/) const {}
  TEGULA_DEVICE void write_pool(const Pool& /*pool*/, int /*slot*/) const {}
  TEGULA_DEVICE void take_over(int /*first*/, int /*end*/, const Handover* /*handovers*/) const {}

  [[nodiscard]] TEGULA_DEVICE float advance(int begin, int end, bool with_output) const {
    // As above. Otherwise the compiler checks at each barrier whether the lanes have parted.
    begin = tile::shuffle(begin, 0);
    end = tile::shuffle(end, 0);
    if (begin == end) return 0;
    if (tile::ballot(with_output) != 0) {
      Feed<T, Size, Channels, true>(problem, layout, place, begin, end).run();
    } else {
      Feed<T, Size, Channels, false>(problem, layout, place, begin, end).run();
    }
    return 0;
  }
};

}  // namespace tegula::ssd::portable
