// The scales of a step's keys, in the form that float16 products can take.
#pragma once

#include "mla/sm90/coded_layout.h"

namespace tegula::mla::sm90::coded {

using Keys = RowMap<tile_keys, warpgroup_warps>;
using Rope = Operand<bf16, tile_keys, rope_columns, warpgroup_warps>;

/// Scales can lie anywhere in float32's range. So each key gets a unit, the power of two that brings its largest scale
/// to between 2^6 and 2^7, where no code can overflow float16. A ratio is a scale in its key's unit.
template <class Loop>
class Units {
  using Format = typename Loop::Format;

  /// The lanes that hold a key take turns at its groups.
  static constexpr int peers = Keys::peers + 1;
  static constexpr int turns = Loop::Staged::ratio_groups / peers;

 public:
  /// Brings the keys' RoPE part into units, and leaves the ratios for the value groups.
  TEGULA_DEVICE Units(Cursor step, Rope& rope) {
    const int first = lane_index() & Keys::peers;
    float scales[Keys::slots][turns];
    TEGULA_UNROLL
    for (int slot = 0; slot < Keys::slots; ++slot) {
      const SharedArray<typename Format::Scale> stored{Loop::scales(step, Keys::at(slot))};
      float peak = 0;
      TEGULA_UNROLL
      for (int turn = 0; turn < turns; ++turn) {
        const int group = first + turn * peers;
        scales[slot][turn] = group < Format::groups ? to_float(stored.load(group)) : 0;
        peak = fmaxf(peak, fabsf(scales[slot][turn]));
      }
      exponents_[slot] = exponent_of(peak) - 6;
      if constexpr (Loop::rope_in_value) exponents_[slot] = larger(exponents_[slot], rope_exponent(rope, slot) - 14);
    }
    TEGULA_UNROLL
    for (int& exponent : exponents_) exponent = within(reduce_lanes<Keys::peers>(exponent, Max{}), -64, 120);

    TEGULA_UNROLL
    for (int i = 0; i < Keys::slots * turns; ++i) {
      const Row key = Keys::at(i / turns);
      const int group = first + i % turns * peers;
      const float ratio = scales[key.slot][i % turns] * inverse(key);
      const uint32_t pair = ratios_[key.slot][i % turns] = pack<f16>(ratio, ratio);
      store_shared(Loop::ratio(step, group, key), static_cast<uint16_t>(pair));
    }
    rope.template for_each<2>([&](Row key, Column column) {
      uint32_t& pair = rope.values[0][Rope::index(key, column) / 2];
      pair = combine_pairs<'*', bf16>(pair, power_of_two_pair(-exponents_[key.slot]));
    });
  }

  [[nodiscard]] TEGULA_DEVICE float log2(Row key) const { return static_cast<float>(exponents_[key.slot]); }
  [[nodiscard]] TEGULA_DEVICE float unit(Row key) const { return exact_power_of_two(exponents_[key.slot]); }
  [[nodiscard]] TEGULA_DEVICE float inverse(Row key) const { return exact_power_of_two(-exponents_[key.slot]); }

  /// In both halves of a word. The whole warp calls this.
  [[nodiscard]] TEGULA_DEVICE uint32_t ratio(int slot, int group) const {
    return shuffle(ratios_[slot][group / peers], (lane_index() & ~Keys::peers) + group % peers);
  }

 private:
  TEGULA_DEVICE static int rope_exponent(const Rope& rope, int slot) {
    uint32_t peaks = 0;
    rope.template for_each<2>([&](Row key, Column column) {
      if (key.slot == slot) peaks = larger_magnitudes(peaks, rope.values[0][Rope::index(key, column) / 2]);
    });
    return peak_exponent(peaks);
  }

  int exponents_[Keys::slots];
  uint32_t ratios_[Keys::slots][turns];
};

}  // namespace tegula::mla::sm90::coded
