#include "tegula/info.h"

#include <tvm/ffi/container/array.h>

#include "bindings/call.h"
#include "runtime/device.h"

namespace tegula::bindings {
namespace {

using Strings = ffi::Array<ffi::String>;

ffi::String text(std::string_view view) { return {view.data(), view.size()}; }

Strings describe_build() {
  const BuildInfo build = build_info();
  return {text(build.version), text(build.compiler), text(build.gpu)};
}

ffi::Array<Strings> list_kernels() {
  ffi::Array<Strings> rows;
  for (const KernelInfo& kernel : kernels()) {
    rows.push_back({text(kernel.operation), text(kernel.name), kernel.device == DeviceKind::gpu ? "gpu" : "cpu"});
  }
  return rows;
}

/// Throws if the build cannot run on a GPU.
void check_gpu(int index) { device_info({DeviceKind::gpu, index}); }

}  // namespace

TEGULA_EXPORT(describe_build);
TEGULA_EXPORT(list_kernels);
TEGULA_EXPORT(check_gpu);
TEGULA_EXPORT(force_portable);

}  // namespace tegula::bindings
