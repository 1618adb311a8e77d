#include "runtime/operation.h"

#include <string>

#include "runtime/check.h"

namespace tegula {
namespace {

std::vector<KernelInfo>& registry() {
  static std::vector<KernelInfo> all;
  return all;
}

}  // namespace

void register_kernel(const KernelInfo& kernel) { registry().push_back(kernel); }

std::vector<KernelInfo> kernels() { return registry(); }

BuildInfo build_info() { return {.version = TEGULA_VERSION, .compiler = TEGULA_COMPILER, .gpu = gpu_build()}; }

std::byte* find_workspace(std::string_view operation, const Context& context, size_t needed) {
  const auto workspace =
      context.workspace.size() < needed && context.allocate ? context.allocate(needed) : context.workspace;
  if (workspace.size() < needed) {
    refuse(operation, "workspace must hold ", needed, " bytes, found ", workspace.size());
  }
  if (needed > 0 && reinterpret_cast<uintptr_t>(workspace.data()) % 16 != 0) {
    refuse(operation, "workspace must be 16-byte aligned, found address ", static_cast<const void*>(workspace.data()));
  }
  return workspace.data();
}

void refuse_problem(std::string_view operation, std::string_view forced, const DeviceInfo& device) {
  std::string names;
  for (const KernelInfo& kernel : registry()) {
    if (kernel.operation != operation || kernel.device != device.kind) continue;
    if (kernel.name == forced) refuse(operation, "kernel '", forced, "' does not support this call on this device");
    names.append(names.empty() ? "'" : ", '").append(kernel.name).append("'");
  }
  if (!forced.empty()) refuse(operation, "kernel must be one of ", names, " on this device, found '", forced, "'");
  refuse(operation, "none of the kernels ", names, " supports this call on this device");
}

}  // namespace tegula
