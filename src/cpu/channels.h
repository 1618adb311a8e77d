// A vector of neighbouring channels, with the interface of runtime/channels.h.
#pragma once

#include "cpu/convert.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

struct Channels {
  static constexpr int width = lanes;
  using Values = Floats;
  using Raw = Floats;

  int first;
  int end;  ///< Channels from here on read as zeros, and are not written.

  template <int Rank, class... Index>
  [[nodiscard, gnu::always_inline]] Floats fetch(const View<Rank>& view, Index... index) const {
    return Line(view, end, index...).load(first);
  }

  [[gnu::always_inline]] static Floats widen(Floats raw) { return raw; }

  template <int Rank, class... Index>
  [[gnu::always_inline]] void store(const View<Rank>& view, Floats values, Index... index) const {
    Line(view, end, index...).store(first, values);
  }

  [[nodiscard, gnu::always_inline]] Floats parameter(const View<1>& view) const {
    return view ? fetch(view) : Floats{};
  }
  [[nodiscard, gnu::always_inline]] Floats load_floats(float* row) const { return fetch(dense(row)); }
  [[gnu::always_inline]] void store_floats(float* row, Floats values) const { store(dense(row), values); }

  template <int Rank>
  [[nodiscard]] Floats gather(const View<Rank>& view, int64_t offset, int64_t stride) const {
    View<2> line;
    line.data = view.data;
    line.dtype = view.dtype;
    line.strides[0] = offset;
    line.strides[1] = stride;
    return fetch(line, 1);
  }

  [[gnu::always_inline]] static Floats sigmoid(Floats x) { return cpu::sigmoid(x); }

 private:
  [[gnu::always_inline]] static View<1> dense(float* row) {
    View<1> view;
    view.data = row;
    view.strides[0] = 1;
    return view;
  }
};

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
