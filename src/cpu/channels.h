// A vector of neighbouring channels, with the interface of runtime/channels.h.
#pragma once

#include "cpu/convert.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

/// `What` holds for all the tensors that are fetched and stored.
template <Known What>
struct Channels {
  static constexpr int width = lanes;
  using Values = Floats;
  using Raw = Floats;

  int first;
  int end;  ///< Channels from here on read as zeros, and are not written.

  template <int Rank, class... Index>
  [[nodiscard, gnu::always_inline]] Floats fetch(const View<Rank>& view, Index... index) const {
    const Line line = line_of(view, index...);
    line.prefetch(ahead);
    return line.load(0);
  }

  [[gnu::always_inline]] static Floats widen(Floats raw) { return raw; }

  template <int Rank, class... Index>
  [[gnu::always_inline]] void store(const View<Rank>& view, Floats values, Index... index) const {
    line_of(view, index...).store(0, values);
  }

  [[nodiscard, gnu::always_inline]] Floats parameter(const View<1>& view) const {
    return view ? Line(view, end).load(first) : Floats{};
  }
  [[nodiscard, gnu::always_inline]] Floats load_floats(float* row) const { return floats(row).load(0); }
  [[gnu::always_inline]] void store_floats(float* row, Floats values) const { floats(row).store(0, values); }

  template <int Rank>
  [[nodiscard]] Floats gather(const View<Rank>& view, int64_t offset, int64_t stride) const {
    View<2> line;
    line.data = view.data;
    line.dtype = view.dtype;
    line.strides[0] = offset;
    line.strides[1] = stride;
    return Line(line, end, 1).load(first);
  }

  [[gnu::always_inline]] static Floats sigmoid(Floats x) { return cpu::sigmoid(x); }

 private:
  static constexpr int ahead = 128;  // Channels from a fetch to the prefetch that goes with it.

  // From `first` on.
  template <int Rank, class... Index>
  [[nodiscard, gnu::always_inline]] Line line_of(View<Rank> view, Index... index) const {
    static_assert(sizeof...(index) == Rank - 1);
    if constexpr (What != Known::nothing) {
      view.dtype = What == Known::f32 ? DType::f32 : DType::bf16;
      view.strides[Rank - 1] = 1;
    }
    return Line(view, end - first, index..., first).template as<What>();
  }

  [[nodiscard, gnu::always_inline]] Line floats(float* row) const {
    View<1> view;
    view.data = row;
    view.strides[0] = 1;
    return Line(view, end - first, first).as<What == Known::nothing ? What : Known::f32>();
  }
};

/// Calls `body.operator()<Channels>()` for tensors of one type, of which those that are given have `count` channels.
template <class Body, int Rank, class... Views>
void with_channels(Body body, int count, const View<Rank>& first, const Views&... rest) {
  const bool is_dense = first.strides[Rank - 1] == 1 && (... && (!rest || rest.strides[Rank - 1] == 1));
  with_known(first.dtype, is_dense && count % lanes == 0,
             [&]<Known What>() { body.template operator()<Channels<What>>(); });
}

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
