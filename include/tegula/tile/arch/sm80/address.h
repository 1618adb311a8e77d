// Pointers to shared memory, and the types that move through them.
#pragma once

#include <type_traits>

#include "tegula/tile/arch/types.h"

namespace tegula::tile::arch {

template <int Count>
using Words = std::conditional_t<Count == 4, uint4, uint2>;

template <class T>
TEGULA_DEVICE T* pointer(Shared address) {
  return static_cast<T*>(__cvta_shared_to_generic(address.address));
}

/// Needs Hopper.
template <class T>
TEGULA_DEVICE T* pointer(ClusterShared address) {
  T* generic;
  asm("cvta.shared::cluster.u64 %0, %1;" : "=l"(generic) : "l"(uint64_t{address.address}));
  return generic;
}

/// The same address. The compiler cannot take it apart, so a constant that is added to it becomes an immediate offset.
TEGULA_DEVICE Shared opaque(Shared address) {
  asm("" : "+r"(address.address));
  return address;
}

}  // namespace tegula::tile::arch
