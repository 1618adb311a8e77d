// Moves one slab's state between a warpgroup's registers and global memory.
#pragma once

#include "ssd/sm90/weights.h"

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

  /// The test keeps the compiler from scaling into other registers and moving the state back. With two parts it has
  /// none to move them to, and the branch would make it spill.
  TEGULA_DEVICE void scale(float factor) {
    if (part_count == 1 && factor == 1) return;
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

/// A slab of one slot. Rows are contiguous, aligned to two elements, and a multiple of eight long.
struct PoolState {
  void* data;
  int64_t row_stride;
  DType dtype;
  int rows;
  int columns;

  TEGULA_DEVICE static PoolState of(const Problem& problem, const View<4>& states, int slot, int head, int channel) {
    void* data = states.dtype == DType::f32 ? static_cast<void*>(states.at<float>(slot, head, channel))
                                            : states.at<bf16>(slot, head, channel);
    return {data, states.strides[2], states.dtype, problem.head_dim - channel, problem.state};
  }

  [[nodiscard]] TEGULA_DEVICE PoolState from_column(int column) const {
    return {static_cast<std::byte*>(data) + column * (dtype == DType::f32 ? 4 : 2), row_stride, dtype, rows,
            columns - column};
  }

  /// One warp asks for the state to be brought into L2.
  TEGULA_DEVICE void prefetch() const {
    const int element_bytes = dtype == DType::f32 ? 4 : 2;
    for (int row = lane_index(); row < std::min(rows, int{slab_channels}); row += warp_size) {
      const auto* start = static_cast<const std::byte*>(data) + row * row_stride * element_bytes;
      for (int offset = 0; offset < columns * element_bytes; offset += 128) prefetch_global(start + offset);
    }
  }

  /// `state` holds zeros on entry. Rows past the end get the last one's values, and are never stored.
  template <int State>
  TEGULA_DEVICE void load(SlabState<State>& state) const {
    // What is loaded waits in the state's own registers, so that all loads are in flight before the first is used.
    const auto load_pairs = [&]<class Element>(auto keep) {
      for_each_row([&](Row row) { for_each_pair<Element>(state, row, std::min<int>(row, rows - 1), keep); });
    };
    if (dtype == DType::f32) {
      load_pairs.template operator()<float>([](const Vector<float, 2>* address, float& first, float& second) {
        const auto pair = load_global(address);
        first = pair[0];
        second = pair[1];
      });
      return;
    }
    load_pairs.template operator()<uint16_t>([](const Vector<uint16_t, 2>* address, float& first, float&) {
      first = std::bit_cast<float>(load_global(address));
    });
    state.for_each_pair([&](Row, Column, float& first, float& second) {
      const auto word = std::bit_cast<uint32_t>(first);
      const FloatPair pair = dtype == DType::bf16 ? unpack<bf16>(word) : unpack<f16>(word);
      first = pair.first;
      second = pair.second;
    });
  }

  template <int State>
  TEGULA_DEVICE void store(SlabState<State>& state) const {
    for_each_row([&](Row row) {
      if (row >= rows) return;
      if (dtype == DType::f32) {
        for_each_pair<float>(state, row, row, [](Vector<float, 2>* address, float first, float second) {
          store_global(address, {{first, second}});
        });
        return;
      }
      for_each_pair<uint16_t>(state, row, row, [&](Vector<uint16_t, 2>* address, float first, float second) {
        const uint32_t word = dtype == DType::bf16 ? pack<bf16>(first, second) : pack<f16>(first, second);
        store_global(address, std::bit_cast<Vector<uint16_t, 2>>(word));
      });
    });
  }

  template <class Visit>
  TEGULA_DEVICE static void for_each_row(Visit visit) {
    using Rows = RowMap<slab_channels, warpgroup_warps>;
    TEGULA_UNROLL
    for (int slot = 0; slot < Rows::slots; ++slot) visit(Rows::at(slot));
  }

  /// Calls `visit(address in stored_row, first, second)` for this lane's pairs of a row.
  template <class Element, int State, class Visit>
  TEGULA_DEVICE void for_each_pair(SlabState<State>& state, Row row, int stored_row, Visit visit) const {
    using Columns = ColumnMap<State>;
    Element* start = static_cast<Element*>(data) + stored_row * row_stride + Columns::at(0);
    TEGULA_UNROLL
    for (int slot = 0; slot < Columns::slots; slot += 2) {
      const int skipped = slot / Lanes::column_run * Lanes::column_group;
      if (skipped >= columns) continue;
      visit(reinterpret_cast<Vector<Element, 2>*>(start + skipped), state(row, Columns::at(slot)),
            state(row, Columns::at(slot + 1)));
    }
  }
};

/// What the summary pass finds out about one slab of one piece, besides its state.
struct alignas(8) Summary {
  float decay;
  int opens_sequence;  ///< If so, the state covers the piece's last sequence, and earlier pieces have no share in it.
};

/// Each array has an entry for each slab of each piece. A state is 64 x the padded state size, in register order.
struct Workspace {
  float* states;
  float* copies;  ///< The last initial state that the piece reads from a slot.
  Summary* summaries;
};

/// A state in the workspace. Only a scanner reads what a scanner wrote, so values lie as they do in registers.
template <int State>
class PieceState {
 public:
  TEGULA_DEVICE PieceState(float* states, int index)
      : own_(reinterpret_cast<Quad*>(states + int64_t{index} * slab_channels * State) +
             thread_index() % warpgroup_size) {}

  TEGULA_DEVICE void store(SlabState<State>& state) const {
    for_each_quad(state, [&](Quad* address, const float* values) {
      store_global(address, {{values[0], values[1], values[2], values[3]}});
    });
  }

  /// state += this * weight
  TEGULA_DEVICE void add_to(SlabState<State>& state, float weight) const {
    for_each_quad(state, [&](const Quad* address, float* values) {
      const Quad quad = load_global(address);
      TEGULA_UNROLL
      for (int i = 0; i < 4; ++i) values[i] += quad[i] * weight;
    });
  }

 private:
  using Quad = Vector<float, 4>;

  template <class Visit>
  TEGULA_DEVICE void for_each_quad(SlabState<State>& state, Visit visit) const {
    constexpr int part_quads = SlabState<State>::part_columns * slab_channels / warpgroup_size / 4;
    TEGULA_UNROLL
    for (int quad = 0; quad < part_quads * state.part_count; ++quad) {
      visit(own_ + quad * warpgroup_size, &state.parts[quad / part_quads].values[0][quad % part_quads * 4]);
    }
  }

  Quad* own_;
};

/// Adds up the pieces from `last` back to the one in which the sequence started, unless `Chain` has.
/// `state` holds zeros on entry.
template <int State>
TEGULA_DEVICE void add_pieces(SlabState<State>& state, const Workspace& workspace, const Schedule& schedule, int last) {
  float weight = 1;
  TEGULA_NO_UNROLL
  for (int index = last; index >= 0; index -= schedule.split_units * schedule.width) {
    const Summary summary = load_global(workspace.summaries + index);
    PieceState<State>(workspace.states, index).add_to(state, weight);
    if (summary.opens_sequence != 0 || schedule.chained) return;
    weight *= summary.decay;
  }
}

}  // namespace tegula::ssd::sm90
