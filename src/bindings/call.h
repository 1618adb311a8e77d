// What every binding does: take DLPack tensors as they are, and supply the framework's stream and memory.
#pragma once

#include <optional>
#include <string_view>

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include "tegula/context.h"
#include "tegula/error.h"
#include "tegula/ssd.h"
#include "tegula/tensor.h"

namespace tegula::bindings {

namespace ffi = tvm::ffi;

/// Memory from the framework's allocator, for its current stream.
ffi::Tensor allocate_bytes(Device device, size_t bytes);

/// One call from Python. Tensors arrive untyped, so that a wrong one is refused by its name.
class Call {
 public:
  /// `kernel` is None, or the name of the kernel to force.
  Call(std::string_view operation, ffi::Optional<ffi::String> kernel)
      : operation_(operation), kernel_(kernel.value_or(ffi::String())) {}

  [[nodiscard]] Tensor tensor(std::string_view name, ffi::AnyView value) const;
  [[nodiscard]] std::optional<Tensor> optional(std::string_view name, ffi::AnyView value) const;
  [[nodiscard]] std::string_view kernel() const { return {kernel_.data(), kernel_.size()}; }

  /// States and their slots, if either is given.
  [[nodiscard]] std::optional<StatePool> pool(std::string_view name, ffi::AnyView states, std::string_view slots_name,
                                              ffi::AnyView slots) const;

  /// The framework's current stream on `device`, and its allocator. A workspace lives as long as this call.
  Context context(Device device);

 private:
  std::string_view operation_;
  ffi::String kernel_;
  std::optional<ffi::Tensor> workspace_;
};

/// Wraps a function so that a refused argument reaches Python as ValueError. Other errors are RuntimeError.
template <class Result, class... Arguments>
auto with_python_errors(Result (*function)(Arguments...)) {
  return [function](Arguments... arguments) -> Result {
    try {
      return function(arguments...);
    } catch (const InvalidArgument& error) {
      throw ffi::Error("ValueError", error.what(), "");
    } catch (const std::runtime_error& error) {
      throw ffi::Error("RuntimeError", error.what(), "");
    }
  };
}

}  // namespace tegula::bindings

/// Makes `function` callable from Python under its own name.
#define TEGULA_EXPORT(function) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(function, ::tegula::bindings::with_python_errors(function))
