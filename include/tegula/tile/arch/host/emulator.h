// What a test can set and read on the emulated GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tegula/error.h"
#include "tegula/tile/arch/lanes.h"

namespace tegula::tile::host {

/// The byte that fills whatever a kernel must not rely on: NaN in float32, float16, bfloat16, e4m3 and e5m2.
constexpr int poison = 0xff;

/// A kernel did something that hangs, traps or gives results that depend on timing on a GPU.
class KernelFault : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// Passes of a warp through the 32 banks of shared memory.
struct BankCounts {
  int64_t passes = 0;
  int64_t conflicts = 0;  ///< Those that a layout without conflicts would save.
};

#if TEGULA_CDNA
inline arch::Chip chip_named(const std::string& name) {
  for (const arch::Chip& chip : {arch::gfx90a, arch::gfx942, arch::gfx950, arch::hygon}) {
    if (name == chip.name) return chip;
  }
  throw InvalidArgument("chip must be gfx90a, gfx942, gfx950 or hygon, found " + name);
}
#endif

struct Emulator {
#if TEGULA_CDNA
  arch::Chip chip = arch::gfx942;
  int shared_bytes = chip.shared_bytes;  ///< The most that one block may have.
#else
  int shared_bytes = 227 * 1024;  ///< The most that one block may have.
#endif

  /// With a kernel's `blocks_per_multiprocessor`, this bounds how many blocks can wait for each other.
  int multiprocessors = 4;

  /// Starts clusters from the last to the first, which shows a kernel that counts on their order.
  bool backwards = false;

  /// The global memory that kernels may touch. While it is empty, addresses are not checked.
  std::vector<std::span<const std::byte>> memory;

  /// While this is set, launches add to `banks`.
  bool count_banks = false;
  BankCounts banks;
};

inline Emulator emulator;

}  // namespace tegula::tile::host
