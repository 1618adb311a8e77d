#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

namespace tegula {

/// Where and how one call runs. The library never allocates device memory and never synchronizes.
struct Context {
  /// The stream (a cudaStream_t or hipStream_t) that GPU work is queued on. It belongs to the tensors' device.
  void* stream = nullptr;

  /// Scratch memory on the tensors' device: 16-byte aligned, and at least as large as the operation's `_workspace`
  /// function says. It may hold anything on entry. Calls that can run at the same time need one each.
  std::span<std::byte> workspace = {};

  /// Forces a kernel from `kernels()` by name. Left empty, the first one that supports the call runs.
  std::string_view kernel = {};

  /// If set, and `workspace` is too small, this is called once with the bytes needed and gives the memory to use. That
  /// saves asking the `_workspace` function, which checks the arguments a second time.
  std::function<std::span<std::byte>(size_t)> allocate = {};
};

}  // namespace tegula
