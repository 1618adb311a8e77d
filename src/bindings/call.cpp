#include "bindings/call.h"

#include <tvm/ffi/dtype.h>

#include "runtime/check.h"
#include "runtime/device.h"

namespace tegula::bindings {
namespace {

struct TypeCode {
  DLDataTypeCode code;
  int bits;
  DType dtype;
};

constexpr TypeCode type_codes[] = {
    {kDLBfloat, 16, DType::bf16},
    {kDLFloat, 32, DType::f32},
    {kDLFloat, 16, DType::f16},
    {kDLFloat, 64, DType::f64},
    {kDLInt, 32, DType::i32},
    {kDLInt, 64, DType::i64},
    {kDLInt, 16, DType::i16},
    {kDLInt, 8, DType::i8},
    {kDLUInt, 8, DType::u8},
    {kDLBool, 8, DType::boolean},
    {kDLFloat8_e4m3fn, 8, DType::e4m3},
    {kDLFloat8_e5m2, 8, DType::e5m2},
    {kDLFloat8_e4m3fnuz, 8, DType::e4m3fnuz},
    {kDLFloat8_e5m2fnuz, 8, DType::e5m2fnuz},
    {kDLFloat8_e8m0fnu, 8, DType::e8m0},
};

std::optional<DType> dtype_of(DLDataType type) {
  for (const auto& [code, bits, dtype] : type_codes) {
    if (type.code == code && type.bits == bits && type.lanes == 1) return dtype;
  }
  return std::nullopt;
}

DLDeviceType gpu_type() { return uses_hip() ? kDLROCM : kDLCUDA; }

DLDevice place_of(Device device) { return {device.kind == DeviceKind::gpu ? gpu_type() : kDLCPU, device.index}; }

}  // namespace

ffi::Tensor allocate_bytes(Device device, size_t bytes) {
  const auto size = static_cast<int64_t>(bytes);
  try {
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::ShapeView(&size, 1), {kDLUInt, 8, 1}, place_of(device));
  } catch (const ffi::Error& error) {
    if (error.kind() != "MemoryError") throw;
    throw ffi::Error("tegula.OutOfMemory", error.message(), "");  // Python raises the framework's own error for this.
  }
}

Tensor Call::tensor(std::string_view name, ffi::AnyView value) const {
  const std::optional<DLTensor*> found = value.try_cast<DLTensor*>();
  if (!found || *found == nullptr) refuse(operation_, name, " must be a tensor, found ", value.GetTypeKey());
  const DLTensor& source = **found;

  const std::optional<DType> dtype = dtype_of(source.dtype);
  if (!dtype) {
    refuse(operation_, name, " must have a real floating-point or integer dtype that tegula knows, found ",
           ffi::DLDataTypeToString(source.dtype));
  }
  const DLDeviceType place = source.device.device_type;
  const bool on_gpu = place == kDLCUDA || place == kDLROCM;
  if (!on_gpu && place != kDLCPU && place != kDLCUDAHost && place != kDLROCMHost) {
    refuse(operation_, name, " must be on a CPU, a CUDA or a ROCm device, found DLPack device type ",
           static_cast<int>(place));
  }
  if (on_gpu && place != gpu_type()) {
    refuse(operation_, name, " is on ", place == kDLROCM ? "an AMD" : "an NVIDIA", " GPU, which this build has no ",
           "code for; build with `pip install . -C cmake.define.TEGULA_HIP=", place == kDLROCM ? "ON" : "OFF", "`");
  }
  if (source.ndim > Tensor::max_rank) {
    refuse(operation_, name, " must have at most ", Tensor::max_rank, " axes, found ", source.ndim);
  }
  const Device device = on_gpu ? Device{DeviceKind::gpu, source.device.device_id} : Device{};
  const auto rank = static_cast<size_t>(source.ndim);
  return {static_cast<std::byte*>(source.data) + source.byte_offset, *dtype, device,
          std::span<const int64_t>(source.shape, rank),
          std::span<const int64_t>(source.strides, source.strides != nullptr ? rank : 0)};
}

std::optional<Tensor> Call::optional(std::string_view name, ffi::AnyView value) const {
  if (value == nullptr) return std::nullopt;
  return tensor(name, value);
}

std::optional<StatePool> Call::pool(std::string_view name, ffi::AnyView states, std::string_view slots_name,
                                    ffi::AnyView slots) const {
  if (states == nullptr && slots == nullptr) return std::nullopt;
  return StatePool{tensor(name, states), optional(slots_name, slots)};
}

Context Call::context(Device device) {
  const auto allocate = [this, device](size_t bytes) {
    workspace_ = allocate_bytes(device, bytes);
    return std::span(static_cast<std::byte*>(workspace_->data_ptr()), bytes);
  };
  void* stream = device.kind == DeviceKind::gpu ? TVMFFIEnvGetStream(gpu_type(), device.index) : nullptr;
  return {.stream = stream, .kernel = kernel(), .allocate = allocate};
}

}  // namespace tegula::bindings
