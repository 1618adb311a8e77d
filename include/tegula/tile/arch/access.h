// Loads and stores of shared memory on every GPU. A value of 1, 2, 4, 8 or 16 bytes moves in one aligned access.
#pragma once

#include <bit>
#include <type_traits>

#ifdef __HIP__
#include "tegula/tile/arch/cdna/address.h"
#else
#include "tegula/tile/arch/sm80/address.h"
#endif

namespace tegula::tile {
namespace arch {

// The built-in type that makes the compiler move a T in one instruction.
template <class T>
using Word = std::conditional_t<(sizeof(T) > 4), Words<(sizeof(T) + 3) / 4>, Unsigned<sizeof(T)>>;

}  // namespace arch

/// `Address` is `Shared`, or `ClusterShared`.
template <class T, class Address = Shared>
TEGULA_DEVICE T load_shared(Address address) {
  const arch::Word<T> word = *arch::pointer<arch::Word<T>>(address);
  return std::bit_cast<T>(word);
}

template <class T, class Address = Shared>
TEGULA_DEVICE void store_shared(Address address, T value) {
  *arch::pointer<arch::Word<T>>(address) = std::bit_cast<arch::Word<T>>(value);
}

}  // namespace tegula::tile
