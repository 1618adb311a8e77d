// Checks of the pools of states that the scan and the convolution take.
#pragma once

#include "runtime/operands.h"
#include "ssd/problem.h"

namespace tegula::ssd {

/// What a call's pools have in common.
struct PoolEntries {
  Axis states;  ///< Of a pool without slots.
  Axis slots;
  int64_t pad_slot;

  /// For a call over whole sequences. Labels may look up any number of slots.
  static PoolEntries of(const auto& call, int batch, int sequences) {
    const Axis entries = call.cu_seqlens ? Axis{"sequences", sequences} : Axis{"batch", batch};
    return {entries, call.seq_idx ? Axis{"sequences"} : entries, call.pad_slot};
  }
};

/// `axes` are those of one state.
template <class... Axes>
Pool read_pool(Operands& operands, std::string_view name, const Tensor& states, std::string_view slots_name,
               const std::optional<Tensor>& slots, const PoolEntries& entries, Axes... axes) {
  const Argument argument = operands.read_floats(name, states).shape({slots ? Axis{"slots"} : entries.states, axes...});
  const int size = counted(argument, "slots", states.shape[0]);
  return {.states = View<4>(states),
          .slots = View<1>(slots),
          .size = size,
          .entries = slots ? operands.read_list(slots_name, *slots, entries.slots) : size,
          .pad_slot = entries.pad_slot};
}

/// The tensor of a pool that may have been left out.
inline const Tensor* states_of(const auto& pool) { return pool ? &pool->states : nullptr; }

/// Checks the gradient of initial states. A pool with slots has none.
inline void write_dinitial(Operands& operands, const std::optional<Tensor>& dinitial, const auto& initial) {
  if (!dinitial) return;
  if (!initial || initial->slots) {
    refuse(operands.operation(), "dinitial needs initial_states without initial_slots, found otherwise");
  }
  operands.write_like("dinitial", *dinitial, initial->states);
}

}  // namespace tegula::ssd
