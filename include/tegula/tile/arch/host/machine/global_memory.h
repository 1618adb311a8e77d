// Checked access to global memory, which is the host's own.
#pragma once

#include "tegula/tile/arch/host/machine/fault.h"

namespace tegula::tile::host {

inline bool contains(std::span<const std::byte> region, const void* address, size_t bytes) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(region.data());
  return offset <= region.size() && bytes <= region.size() - offset;
}

inline bool in_kernel_object(const void* address, size_t bytes) {
  return contains({static_cast<const std::byte*>(machine->grid.kernel), machine->grid.kernel_bytes}, address, bytes);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void report_stray(const void* address, size_t bytes, const char* what) {
  const auto offset_in = [&](std::span<const std::byte> region) {
    return reinterpret_cast<intptr_t>(address) - reinterpret_cast<intptr_t>(region.data());
  };
  const auto nearest = std::ranges::min(emulator.memory, {}, [&](std::span<const std::byte> region) {
    return std::max(-offset_in(region), offset_in(region) - std::ssize(region));
  });
  fault({"out of bounds: ", what, " touches ", bytes, " bytes of global memory at byte ", offset_in(nearest),
         " of the nearest buffer, which has ", nearest.size()});
}

[[gnu::noinline]] inline void check_global(const void* address, size_t bytes, size_t alignment, const char* what) {
  self->block->used_global = true;
  if (const size_t excess = reinterpret_cast<uintptr_t>(address) & (alignment - 1); excess != 0) {
    fault({"misaligned: ", what, " needs a multiple of ", alignment, " bytes, found a global address ", excess,
           " past one"});
  }
  for (const auto region : emulator.memory) {
    if (contains(region, address, bytes)) return;
  }
  if (!emulator.memory.empty() && !in_kernel_object(address, bytes)) report_stray(address, bytes, what);
}

inline void check_bulk(const void* global, int bytes) {
  if (bytes < 0 || bytes % 16 != 0) fault({"misaligned: a bulk copy moves a multiple of 16 bytes, found ", bytes});
  check_global(global, bytes, 16, "a bulk copy");
}

}  // namespace tegula::tile::host
