// The host's twin of cuda/launch.h. A launch returns when the kernel has ended, or throws `host::KernelFault`.
#pragma once

#include <cstring>

#include "tegula/tile/arch/host/machine/global_memory.h"
#include "tegula/tile/arch/host/machine/grid.h"
#include "tegula/tile/arch/kernel.h"

namespace tegula::tile {

template <class Kernel>
void launch(const Kernel& kernel, const Launch& shape) {
  if (!arch::has_blocks<Kernel>(shape)) return;
  const auto body = [](const void* object) { (*static_cast<const Kernel*>(object))(); };
  host::run_grid({&kernel, sizeof(Kernel), body, Kernel::threads, arch::named_registers<Kernel>(),
                  arch::resident_blocks<Kernel>(), shape});
}

inline void clear_memory(void* data, size_t bytes, void* /*stream*/) { std::memset(data, 0, bytes); }

}  // namespace tegula::tile
