// Global loads and stores, atomics and cp.async.
#pragma once

#include <bit>

#include <cuda/atomic>

#include "tegula/tile/arch/access.h"

namespace tegula::tile {

/// The start of the block's shared memory, aligned to 1024 bytes.
TEGULA_DEVICE Shared shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return {static_cast<uint32_t>(__cvta_generic_to_shared(dynamic_shared))};
}

template <class T>
TEGULA_DEVICE T load_global(const T* address, Reuse reuse = Reuse::normal) {
  const auto* source = reinterpret_cast<const arch::Word<T>*>(address);
  const arch::Word<T> word = reuse == Reuse::none ? __ldcs(source) : *source;
  return std::bit_cast<T>(word);
}

template <class T>
TEGULA_DEVICE void store_global(T* address, T value, Reuse reuse = Reuse::normal) {
  auto* target = reinterpret_cast<arch::Word<T>*>(address);
  const auto word = std::bit_cast<arch::Word<T>>(value);
  if (reuse == Reuse::none) {
    __stcs(target, word);
  } else if constexpr (sizeof(T) > 4) {
    __stwb(target, word);  // The compiler may split an assignment into words.
  } else {
    *target = word;
  }
}

/// Asks for the line that holds `address` to be brought into L2.
TEGULA_DEVICE void prefetch_global(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// An integer in global memory that blocks share: load, store, fetch_add and fetch_max.
template <class T>
using Atomic = cuda::atomic_ref<T, cuda::thread_scope_device>;
using cuda::std::memory_order_acq_rel;
using cuda::std::memory_order_acquire;
using cuda::std::memory_order_relaxed;
using cuda::std::memory_order_release;

/// Starts a copy of `Bytes` bytes. Only the first `valid_bytes` are read; the rest become zeros. L2 fetches the `Fetch`
/// bytes around them.
template <int Bytes, int Fetch = 128>
TEGULA_DEVICE void copy_async(Shared target, const void* source, int valid_bytes = Bytes) {
  arch::check_copy<Bytes, Fetch>();
#define TEGULA_COPY(cache)                                                                                        \
  asm volatile("cp.async." cache ".shared.global.L2::%4B [%0], [%1], %3, %2;" ::"r"(target.address), "l"(source), \
               "r"(valid_bytes), "n"(Bytes), "n"(Fetch)                                                           \
               : "memory")
  if constexpr (Bytes == 16) {
    TEGULA_COPY("cg");
  } else {
    TEGULA_COPY("ca");
  }
#undef TEGULA_COPY
}

/// Closes a group of this thread's `copy_async` calls.
TEGULA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's groups are unfinished.
template <int Pending = 0>
TEGULA_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace tegula::tile
