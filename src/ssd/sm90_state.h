// Moves one slab's state between a warpgroup's registers and global memory.
#pragma once

#include "ssd/sm90_block.h"

namespace tegula::ssd::sm90 {

/// [channel][state], in parts of at most 128 columns: one wgmma must fit in the registers that a thread starts with.
template <int State>
struct SlabState {
  static constexpr int part_columns = std::min(State, 128);
  static constexpr int part_count = State / part_columns;

  Accumulator<slab_channels, part_columns, warpgroup_warps> parts[part_count];

  TEGULA_DEVICE float& operator()(Row row, Column column) {
    constexpr int slots = ColumnMap<part_columns>::slots;
    return parts[column.slot / slots](row, Column{column, column.slot % slots});
  }

  /// Calls `visit(row, column, first, second)` for this lane's elements, two neighbours at a time.
  template <class Visit>
  TEGULA_DEVICE void for_each_pair(Visit visit) {
    TEGULA_UNROLL
    for (int part = 0; part < part_count; ++part) {
      tile::for_each_pair(parts[part], [&](Row row, Column column, float& first, float& second) {
        visit(row, shifted<part_columns>(column, part), first, second);
      });
    }
  }

  TEGULA_DEVICE void scale(float factor) {
    for_each_pair([&](Row, Column, float& first, float& second) {
      first *= factor;
      second *= factor;
    });
  }

  /// Waits for all products, of which some add to the state.
  template <class... Others>
  TEGULA_DEVICE void await(Others&... others) {
    if constexpr (part_count == 1) {
      wait_products(parts[0], others...);
    } else {
      wait_products(parts[0], parts[1], others...);
    }
  }
};

/// Rows are contiguous, aligned to two elements, and a multiple of eight long.
struct StoredState {
  void* data;
  int64_t row_stride;
  DType dtype;
  int rows;
  int columns;

  TEGULA_DEVICE static StoredState in_pool(const Problem& problem, const Pool& pool, int slot, int head, int channel) {
    const View<4>& states = pool.states;
    void* data = states.dtype == DType::f32 ? static_cast<void*>(states.at<float>(slot, head, channel))
                                            : states.at<bf16>(slot, head, channel);
    return {data, states.strides[2], states.dtype, problem.head_dim - channel, problem.state};
  }

  template <int State>
  TEGULA_DEVICE static StoredState in_workspace(const Workspace& workspace, int index) {
    return {workspace.states + int64_t{index} * slab_channels * State, State, DType::f32, slab_channels, State};
  }

  /// Calls `visit(address, first, second)` for each pair of this lane's that lies inside.
  template <class Element, int State, class Visit>
  TEGULA_DEVICE void for_each_stored(SlabState<State>& state, Visit visit) const {
    state.for_each_pair([&](Row row, Column column, float& first, float& second) {
      // As a lane's first column plus a constant, which costs no register.
      Element* start = static_cast<Element*>(data) + row * row_stride + ColumnMap<State>::at(0);
      const int skipped = column.slot / Lanes::column_run * Lanes::column_group;
      if (row < rows && skipped < columns) visit(reinterpret_cast<Vector<Element, 2>*>(start + skipped), first, second);
    });
  }
};

/// `state` holds zeros on entry.
template <int State>
TEGULA_DEVICE void load_state(SlabState<State>& state, StoredState source) {
  if (source.dtype == DType::f32) {
    source.for_each_stored<float>(state, [](const Vector<float, 2>* address, float& first, float& second) {
      const auto pair = load_global(address);
      first = pair[0];
      second = pair[1];
    });
    return;
  }
  // The words wait in the state's own registers, so that all loads are in flight before the first is widened.
  source.for_each_stored<uint16_t>(state, [](const Vector<uint16_t, 2>* address, float& first, float&) {
    first = std::bit_cast<float>(load_global(address));
  });
  state.for_each_pair([&](Row, Column, float& first, float& second) {
    const auto word = std::bit_cast<uint32_t>(first);
    const FloatPair pair = source.dtype == DType::bf16 ? unpack<bf16>(word) : unpack<f16>(word);
    first = pair.first;
    second = pair.second;
  });
}

/// Stores `state * scale`.
template <int State>
TEGULA_DEVICE void store_state(StoredState target, SlabState<State>& state, float scale) {
  if (target.dtype == DType::f32) {
    target.for_each_stored<float>(state, [&](Vector<float, 2>* address, float first, float second) {
      store_global(address, {{first * scale, second * scale}});
    });
    return;
  }
  target.for_each_stored<uint16_t>(state, [&](Vector<uint16_t, 2>* address, float first, float second) {
    first *= scale;
    second *= scale;
    const uint32_t word = target.dtype == DType::bf16 ? pack<bf16>(first, second) : pack<f16>(first, second);
    store_global(address, std::bit_cast<Vector<uint16_t, 2>>(word));
  });
}

}  // namespace tegula::ssd::sm90
