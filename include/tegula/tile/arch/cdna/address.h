// CDNA's side of sm80/address.h. Pointers carry their address space.
#pragma once

#include "tegula/tile/arch/types.h"

namespace tegula::tile::arch {

template <int Count>
using Words [[clang::ext_vector_type(Count)]] = uint32_t;

template <class T>
using InShared = T [[clang::address_space(3)]];
template <class T>
using InGlobal = T [[clang::address_space(1)]];

// NOLINTBEGIN(performance-no-int-to-ptr)
template <class T>
TEGULA_DEVICE InShared<T>* pointer(Shared address) {
  return reinterpret_cast<InShared<T>*>(uintptr_t{address.address});
}

template <class T>
TEGULA_DEVICE InGlobal<T>* pointer(const void* address) {
  return reinterpret_cast<InGlobal<T>*>(reinterpret_cast<uintptr_t>(address));
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace tegula::tile::arch
