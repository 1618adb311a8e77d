// The instruction sets that a vector kernel is compiled for, each of which is a kernel of its own in the table.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/operation.h"

namespace tegula::cpu {

enum class Level : uint8_t { baseline, avx2, avx512, avx512_bf16 };

constexpr std::string_view name_of(Level level) {
  constexpr std::string_view names[] = {"baseline", "avx2", "avx512", "avx512_bf16"};
  return names[static_cast<int>(level)];
}

/// The operation's CPU source specializes this for the level that it is being compiled for.
template <class Problem, Level>
const Kernel<Problem>* kernel();

/// The kernels that this machine can run, widest first.
template <class Problem>
std::vector<const Kernel<Problem>*> kernels() {
  std::vector<const Kernel<Problem>*> found;
#ifdef __x86_64__
  __builtin_cpu_init();  // Kernel tables are built before main().
  if (__builtin_cpu_supports("x86-64-v4")) {
    if (__builtin_cpu_supports("avx512bf16")) found.push_back(kernel<Problem, Level::avx512_bf16>());
    found.push_back(kernel<Problem, Level::avx512>());
  }
  if (__builtin_cpu_supports("x86-64-v3")) found.push_back(kernel<Problem, Level::avx2>());
#endif
  found.push_back(kernel<Problem, Level::baseline>());
  return found;
}

}  // namespace tegula::cpu
