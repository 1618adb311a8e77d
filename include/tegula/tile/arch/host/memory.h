// The host's twin of sm80/memory.h.
#pragma once

#include <atomic>
#include <bit>
#include <cstring>

#include "tegula/tile/arch/host/machine/global_memory.h"
#include "tegula/tile/arch/host/machine/schedule.h"
#include "tegula/tile/arch/host/machine/shared_memory.h"

namespace tegula::tile {
namespace host {

template <class T>
consteval int access_bytes() {
  static_assert(sizeof(T) <= 16 && std::has_single_bit(sizeof(T)), "one access moves 1, 2, 4, 8 or 16 bytes");
  return sizeof(T);
}

// These three are never inlined, so that the return address tells a kernel's instructions apart.
template <int Bytes>
[[gnu::noinline]] void load_lane(Block& block, Shared address, void* value) {
  read_shared(block, address, value, Bytes, agent_of(*self), "load_shared");
  if (emulator.count_banks) gather_access(__builtin_return_address(0), address, Bytes);
}

template <int Bytes>
[[gnu::noinline]] void store_lane(Block& block, Shared address, const void* value) {
  write_shared(block, address, value, Bytes, "store_shared");
  if (emulator.count_banks) gather_access(__builtin_return_address(0), address, Bytes);
}

[[gnu::noinline]] inline void start_copy(Shared target, const void* source, int bytes, int valid_bytes) {
  if (valid_bytes < 0 || valid_bytes > bytes) fault({"copy_async reads 0 to ", bytes, " bytes, found ", valid_bytes});
  Copy copy{self->copies_started++, self->copy_groups.open(), target, bytes, {}};
  if (valid_bytes > 0) {
    check_global(source, valid_bytes, bytes, "copy_async");
    std::memcpy(copy.data.data(), source, valid_bytes);
  }
  claim_shared(*self->block, target, bytes, bytes, background_agent(copy_in_flight, 1), "copy_async");
  self->copies.push_back(copy);
  if (emulator.count_banks) gather_access(__builtin_return_address(0), target, bytes);
}

[[gnu::noinline]] inline void finish_copies(int pending) {
  const uint32_t last = self->copy_groups.all_but(pending);
  land_copies(*self, agent_of(*self).mark, [&](const Copy& copy) { return copy.group <= last; });
}

/// What comes before any atomic access.
[[gnu::noinline]] inline void begin_atomic(const void* address, size_t bytes, std::memory_order order, bool writes) {
  check_global(address, bytes, bytes, "an atomic");
  if (!writes && ++self->polls % 64 == 0) give_way();  // A loop that polls need not pause.
  Clock& released = self->block->cluster->atomics;
  if (writes) machine->progressed = true;
  if (order == std::memory_order_relaxed) return;
  if (order != std::memory_order_release) self->warp->known.merge(released);
  if (writes && order != std::memory_order_acquire) release(*self->warp, released);
}

}  // namespace host

namespace arch {

inline Shared opaque(Shared address) { return address; }

}  // namespace arch

inline Shared shared_memory() { return {host::shared_start}; }

template <class T>
T load_shared(Shared address) {
  T value;
  host::load_lane<host::access_bytes<T>()>(*host::self->block, address, &value);
  return value;
}

template <class T>
void store_shared(Shared address, T value) {
  host::store_lane<host::access_bytes<T>()>(*host::self->block, address, &value);
}

template <class T>
T load_global(const T* address, Reuse /*reuse*/ = Reuse::normal) {
  host::check_global(address, host::access_bytes<T>(), sizeof(T), "load_global");
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void store_global(T* address, T value, Reuse /*reuse*/ = Reuse::normal) {
  host::check_global(address, host::access_bytes<T>(), sizeof(T), "store_global");
  std::memcpy(address, &value, sizeof(T));
}

inline void prefetch_global(const void* /*address*/) {}

using std::memory_order_acq_rel;
using std::memory_order_acquire;
using std::memory_order_relaxed;
using std::memory_order_release;

// NOLINTBEGIN(modernize-use-nodiscard): an update need not read what it replaces.
/// Fibers change places only where they choose to, so plain accesses are atomic.
template <class T>
class Atomic {
 public:
  explicit Atomic(T& value) : value_(value) {}

  [[nodiscard]] T load(std::memory_order order = std::memory_order_seq_cst) const { return access(order, false); }
  void store(T value, std::memory_order order = std::memory_order_seq_cst) const { access(order) = value; }

  /// Other blocks run before this returns, so tickets are spread over blocks and are served out of order.
  T fetch_add(T step, std::memory_order order = std::memory_order_seq_cst) const {
    const T before = access(order);
    value_ = before + step;
    host::give_way();
    return before;
  }

  T fetch_max(T value, std::memory_order order = std::memory_order_seq_cst) const {
    const T before = access(order);
    value_ = std::max(before, value);
    return before;
  }

 private:
  T& access(std::memory_order order, bool writes = true) const {
    host::begin_atomic(&value_, sizeof(T), order, writes);
    return value_;
  }

  T& value_;
};
// NOLINTEND(modernize-use-nodiscard)

template <int Bytes, int Fetch = 128>
void copy_async(Shared target, const void* source, int valid_bytes = Bytes) {
  arch::check_copy<Bytes, Fetch>();
  host::start_copy(target, source, Bytes, valid_bytes);
}

inline void commit_copies() { ++host::self->copy_groups.committed; }

template <int Pending = 0>
void wait_copies() {
  host::finish_copies(Pending);
}

}  // namespace tegula::tile
