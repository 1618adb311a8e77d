// What Python tests set and read on the emulated GPU.
#include <cstring>

#include <tvm/ffi/container/array.h>

#include "tegula/tile/arch/host/emulator.h"

#include "bindings/call.h"

namespace tegula::bindings {
namespace {

using tile::host::emulator;

void reset_emulator() { emulator = {}; }

void set_multiprocessors(int count) { emulator.multiprocessors = count; }

void set_shared_bytes(int bytes) { emulator.shared_bytes = bytes; }

#if TEGULA_CDNA
void set_chip(const ffi::String& name) { emulator = {.chip = tile::host::chip_named(name)}; }
#endif

void run_backwards() { emulator.backwards = true; }

void forget_memory() { emulator.memory.clear(); }

void allow_memory(int64_t address, int64_t bytes) {
  emulator.memory.emplace_back(std::bit_cast<const std::byte*>(address), bytes);
}

/// Counts from zero.
void count_banks() {
  emulator.count_banks = true;
  emulator.banks = {};
}

/// Passes, and the conflicts among them.
ffi::Array<int64_t> bank_counts() { return {emulator.banks.passes, emulator.banks.conflicts}; }

}  // namespace

TEGULA_EXPORT(reset_emulator);
TEGULA_EXPORT(set_multiprocessors);
TEGULA_EXPORT(set_shared_bytes);
#if TEGULA_CDNA
TEGULA_EXPORT(set_chip);
#endif
TEGULA_EXPORT(run_backwards);
TEGULA_EXPORT(forget_memory);
TEGULA_EXPORT(allow_memory);
TEGULA_EXPORT(count_banks);
TEGULA_EXPORT(bank_counts);

// The linker sends the bindings' allocations through here, so that a workspace is in bounds and starts as poison.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" int __real_TVMFFIEnvTensorAlloc(DLTensor* prototype, TVMFFIObjectHandle* out);

extern "C" int __wrap_TVMFFIEnvTensorAlloc(DLTensor* prototype, TVMFFIObjectHandle* out) {
  if (const int status = __real_TVMFFIEnvTensorAlloc(prototype, out); status != 0) return status;
  const DLTensor& tensor = *TVMFFITensorGetDLTensorPtr(*out);
  const size_t bytes = ffi::GetDataSize(tensor);
  std::memset(tensor.data, tile::host::poison, bytes);
  emulator.memory.emplace_back(static_cast<const std::byte*>(tensor.data), bytes);
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace tegula::bindings
