// The host's twin of sm90/tma.h. A transfer reads its source when it starts, and writes its target at the wait.
#pragma once

#include "tegula/math/half.h"
#include "tegula/tile/arch/host/machine/barriers.h"
#include "tegula/tile/arch/host/machine/global_memory.h"
#include "tegula/tile/arch/host/tensor_map.h"

namespace tegula::tile {
namespace host {

/// Checks an instruction's descriptor and corner, and returns the size of its box in bytes.
inline int box_bytes(const arch::TensorMap& map, std::span<const int> at) {
  if (!in_kernel_object(&map, sizeof(map))) fault({"a TMA descriptor must be a member of the kernel, not a copy"});
  const TensorMapSpec& spec = map.spec;
  if (std::ssize(at) != spec.rank) fault({"a TMA descriptor of rank ", spec.rank, " gets ", at.size(), " coordinates"});
  if (int64_t{at[0]} * spec.element_bytes % 16 != 0) {
    fault({"misaligned: a TMA box starts at a multiple of 16 bytes in its row, found element ", at[0]});
  }
  int bytes = spec.element_bytes;
  for (int axis = 0; axis < spec.rank; ++axis) bytes *= spec.box[axis];
  return bytes;
}

/// Calls `visit(global, offset, bytes)` for each row of a box that lies inside the tensor, cut to the tensor's width.
/// `offset` is its place in the box, before the swizzle.
template <class Visit>
void for_each_box_row(const TensorMapSpec& spec, std::span<const int> at, int bytes, Visit visit) {
  const int64_t first = std::max(at[0], 0);
  const int64_t count = std::min(int64_t{at[0]} + spec.box[0], spec.sizes[0]) - first;
  const int row_bytes = spec.box[0] * spec.element_bytes;
  for (int row = 0; count > 0 && row < bytes / row_bytes; ++row) {
    int64_t offset = first * spec.element_bytes;
    bool inside = true;
    for (int axis = 1, rest = row; inside && axis < spec.rank; rest /= spec.box[axis++]) {
      const int64_t index = int64_t{at[axis]} + rest % spec.box[axis];
      inside = index >= 0 && index < spec.sizes[axis];
      offset += inside ? index * spec.stride_bytes[axis] : 0;
    }
    if (!inside) continue;
    std::byte* global = static_cast<std::byte*>(const_cast<void*>(spec.data)) + offset;
    check_global(global, count * spec.element_bytes, 16, "TMA");
    visit(global, row * row_bytes + (first - at[0]) * spec.element_bytes, count * spec.element_bytes);
  }
}

/// Swizzles a box that lies at `place`, or undoes that.
inline void swizzle_box(std::vector<std::byte>& box, Shared place, int swizzle_bytes) {
  for (uint32_t offset = 0; offset < box.size(); offset += 16) {
    const uint32_t other = swizzled(place.address + offset, swizzle_bytes) - place.address;
    if (other > offset) std::swap_ranges(&box[offset], &box[offset] + 16, &box[other]);
  }
}

inline void start_load(Block& block, Shared target, std::vector<std::byte> data, int alignment, Shared barrier) {
  MemoryBarrier& state = barrier_at(block, barrier);
  std::byte* place = claim_shared(block, target, static_cast<int>(data.size()), alignment,
                                  background_agent(state.actor, state.phase + 1), "a TMA load");
  state.loads.push_back({place, std::move(data)});
  settle(state);
}

[[gnu::noinline]] inline void load_box(Shared target, const arch::TensorMap& map, std::span<const int> at,
                                       Shared barrier, unsigned ranks) {
  const int bytes = box_bytes(map, at);
  shared_offset(*self->block, target, bytes, 128, "a TMA load");
  std::vector<std::byte> box(bytes);
  for_each_box_row(map.spec, at, bytes,
                   [&](const std::byte* row, size_t offset, size_t count) { std::memcpy(&box[offset], row, count); });
  swizzle_box(box, target, map.spec.swizzle_bytes);
  for (; ranks != 0; ranks &= ranks - 1) {
    start_load(block_of_rank(std::countr_zero(ranks), "a TMA multicast"), target, box, 128, barrier);
  }
}

inline std::vector<std::byte> read_for_store(Shared source, int bytes, int alignment) {
  Block& block = *self->block;
  const uint32_t offset = shared_offset(block, source, bytes, alignment, "a TMA store");
  if (self->store_actor == 0)
    self->store_actor = block.cluster->add_actor({ActorInfo::stores, block.index, self->index});
  self->store_groups_unread = self->store_groups.open();
  note_read(block, offset, bytes, background_agent(self->store_actor, self->store_groups.open()), "a TMA store");
  return {block.shared.begin() + offset, block.shared.begin() + offset + bytes};
}

inline void start_store(void* target, std::vector<std::byte> data) {
  std::memset(target, poison, data.size());
  self->stores.push_back({static_cast<std::byte*>(target), std::move(data), self->store_groups.open()});
}

template <Half T>
void add_halves(std::byte* sums, const std::byte* terms, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    T sum;
    T term;
    std::memcpy(&sum, sums + at, sizeof(T));
    std::memcpy(&term, terms + at, sizeof(T));
    sum = from_float<T>(to_float(sum) + to_float(term));
    std::memcpy(sums + at, &sum, sizeof(T));
  }
}

[[gnu::noinline]] inline void store_box(const arch::TensorMap& map, std::span<const int> at, Shared source, bool adds) {
  const int bytes = box_bytes(map, at);
  if (const int least = std::ranges::min(at); least < 0) fault({"out of bounds: a TMA store starts at ", least});
  std::vector<std::byte> box = read_for_store(source, bytes, 128);
  swizzle_box(box, source, map.spec.swizzle_bytes);
  for_each_box_row(map.spec, at, bytes, [&](std::byte* row, size_t offset, size_t count) {
    if (adds) (map.spec.is_bf16 ? add_halves<bf16> : add_halves<f16>)(&box[offset], row, count);
    start_store(row, {&box[offset], &box[offset] + count});
  });
}

[[gnu::noinline]] inline void finish_stores(int pending, bool land) {
  const uint32_t last = self->store_groups.all_but(pending);
  if (self->store_actor != 0) self->warp->known.raise(self->store_actor, last);
  if (self->store_groups_unread <= last) self->store_groups_unread = 0;
  auto store = self->stores.begin();
  for (; land && store != self->stores.end() && store->group <= last; ++store) {
    std::memcpy(store->target, store->data.data(), store->data.size());
  }
  self->stores.erase(self->stores.begin(), store);
}

}  // namespace host

namespace arch {

template <int Rank>
void tma_load(Shared target, const TensorMap& map, const int (&at)[Rank], Shared barrier, Reuse /*reuse*/) {
  host::load_box(target, map, at, barrier, 1U << host::self->block->rank);
}

template <int Rank>
void tma_multicast(Shared target, const TensorMap& map, const int (&at)[Rank], Shared barrier, uint16_t blocks,
                   Reuse /*reuse*/) {
  host::load_box(target, map, at, barrier, blocks);
}

template <int Rank>
void tma_prefetch(const TensorMap& map, const int (&at)[Rank], Reuse /*reuse*/) {
  host::box_bytes(map, at);
}

template <int Rank>
void tma_store(const TensorMap& map, const int (&at)[Rank], Shared source, Reuse /*reuse*/) {
  host::store_box(map, at, source, false);
}

template <int Rank>
void tma_add(const TensorMap& map, const int (&at)[Rank], Shared source) {
  host::store_box(map, at, source, true);
}

inline void prefetch_tensor_map(const TensorMap& /*map*/) {}

[[gnu::noinline]] inline void bulk_multicast(Shared target, const void* source, int bytes, Shared barrier,
                                             uint16_t blocks, Reuse /*reuse*/) {
  host::check_bulk(source, bytes);
  const auto* first = static_cast<const std::byte*>(source);
  for (unsigned ranks = blocks; ranks != 0; ranks &= ranks - 1) {
    host::start_load(host::block_of_rank(std::countr_zero(ranks), "a TMA multicast"), target, {first, first + bytes},
                     16, barrier);
  }
}

inline void bulk_load(Shared target, const void* source, int bytes, Shared barrier, Reuse reuse) {
  bulk_multicast(target, source, bytes, barrier, 1U << host::self->block->rank, reuse);
}

[[gnu::noinline]] inline void bulk_store(void* target, Shared source, int bytes, Reuse /*reuse*/) {
  host::check_bulk(target, bytes);
  host::start_store(target, host::read_for_store(source, bytes, 16));
}

}  // namespace arch

inline void commit_stores() { ++host::self->store_groups.committed; }

template <int Pending = 0>
void wait_stores_read() {
  host::finish_stores(Pending, false);
}

template <int Pending = 0>
void wait_stores() {
  host::finish_stores(Pending, true);
}

}  // namespace tegula::tile
