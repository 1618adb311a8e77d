// CDNA's side of sm80/memory.h, and its loads straight to shared memory (LDS).
#pragma once

#include <atomic>
#include <bit>

#include "tegula/tile/arch/access.h"

namespace tegula::tile {
namespace arch {

// LLVM's own names for these two, since clang's builtins for them are newer than most ROCm releases.
__attribute__((device)) void buffer_load_lds(Words<4> buffer, InShared<void>* first, int bytes, uint32_t offset,
                                             int scalar_offset, int constant_offset,
                                             int cache) __asm("llvm.amdgcn.raw.buffer.load.lds");
__attribute__((device)) void global_load_lds(InGlobal<void>* source, InShared<void>* first, int bytes,
                                             int constant_offset, int cache) __asm("llvm.amdgcn.global.load.lds");

/// Starts a load of `Bytes` from `offset` in a range to `first + Bytes * lane`. Past the range's end it gives zeros.
/// All but the offset is the same in every lane.
template <int Bytes>
TEGULA_DEVICE void load_direct(Shared first, const void* range, uint32_t range_bytes, uint32_t offset) {
  constexpr uint32_t raw_words = 0x20000;  // The descriptor's data format: 32 bits, with no stride or swizzle.
  const auto address = reinterpret_cast<uintptr_t>(range);
  const Words<4> buffer{static_cast<uint32_t>(address), static_cast<uint32_t>(address >> 32) & 0xffff, range_bytes,
                        raw_words};
  buffer_load_lds(buffer, pointer<void>(first), Bytes, offset, 0, 0, 0);
}

/// The same from an address of the lane's own, which is not checked.
template <int Bytes>
TEGULA_DEVICE void load_direct(Shared first, const void* source) {
  global_load_lds(pointer<void>(source), pointer<void>(first), Bytes, 0, 0);
}

}  // namespace arch

TEGULA_DEVICE Shared shared_memory() {
  extern __attribute__((shared, aligned(1024))) uint8_t dynamic_shared[];
  return {static_cast<uint32_t>(reinterpret_cast<uintptr_t>((arch::InShared<uint8_t>*)dynamic_shared))};
}

template <class T>
TEGULA_DEVICE T load_global(const T* address, Reuse reuse = Reuse::normal) {
  const auto* source = arch::pointer<arch::Word<T>>(address);
  const arch::Word<T> word = reuse == Reuse::none ? __builtin_nontemporal_load(source) : *source;
  return std::bit_cast<T>(word);
}

template <class T>
TEGULA_DEVICE void store_global(T* address, T value, Reuse reuse = Reuse::normal) {
  auto* target = arch::pointer<arch::Word<T>>(address);
  if (reuse == Reuse::none) {
    __builtin_nontemporal_store(std::bit_cast<arch::Word<T>>(value), target);
  } else {
    *target = std::bit_cast<arch::Word<T>>(value);
  }
}

TEGULA_DEVICE void prefetch_global(const void* /*address*/) {}

using std::memory_order_acq_rel;
using std::memory_order_acquire;
using std::memory_order_relaxed;
using std::memory_order_release;

// NOLINTBEGIN(modernize-use-nodiscard): an update need not read what it replaces.
template <class T>
class Atomic {
 public:
  TEGULA_DEVICE explicit Atomic(T& value) : value_(&value) {}

  [[nodiscard]] TEGULA_DEVICE T load(std::memory_order order = strongest) const {
    return __hip_atomic_load(value_, static_cast<int>(order), scope);
  }
  TEGULA_DEVICE void store(T value, std::memory_order order = strongest) const {
    __hip_atomic_store(value_, value, static_cast<int>(order), scope);
  }
  TEGULA_DEVICE T fetch_add(T step, std::memory_order order = strongest) const {
    return __hip_atomic_fetch_add(value_, step, static_cast<int>(order), scope);
  }
  TEGULA_DEVICE T fetch_max(T value, std::memory_order order = strongest) const {
    return __hip_atomic_fetch_max(value_, value, static_cast<int>(order), scope);
  }

 private:
  static constexpr std::memory_order strongest = std::memory_order_seq_cst;
  static constexpr int scope = __HIP_MEMORY_SCOPE_AGENT;

  T* value_;
};
// NOLINTEND(modernize-use-nodiscard)

/// A direct load cannot take a target of the lane's own, so this one goes through registers, and is over at once.
template <int Bytes, int Fetch = 128>
TEGULA_DEVICE void copy_async(Shared target, const void* source, int valid_bytes = Bytes) {
  arch::check_copy<Bytes, Fetch>();
  using Piece = Vector<uint32_t, Bytes / 4>;
  store_shared(target, valid_bytes == Bytes ? load_global(static_cast<const Piece*>(source)) : Piece{});
  if (valid_bytes == Bytes) return;
  TEGULA_NO_UNROLL
  for (int i = 0; i < valid_bytes; ++i) store_shared(target + i, load_global(static_cast<const uint8_t*>(source) + i));
}

TEGULA_DEVICE void commit_copies() {}

/// The counter is of instructions, not of groups, so this waits for every load. The compiler does not know that reads
/// of shared memory depend on direct loads.
template <int Pending = 0>
TEGULA_DEVICE void wait_copies() {
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
}

}  // namespace tegula::tile
