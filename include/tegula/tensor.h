#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>

namespace tegula {

enum class DType : uint8_t {
  f64,
  f32,
  f16,
  bf16,
  e4m3,
  e5m2,
  e4m3fnuz,
  e5m2fnuz,
  e8m0,
  i64,
  i32,
  i16,
  i8,
  u8,
  boolean,
};

/// The size of one element, in bytes.
int size_of(DType dtype);

/// The name that PyTorch gives the type, such as "bfloat16".
std::string_view name_of(DType dtype);

enum class DeviceKind : uint8_t { cpu, gpu };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A view of memory that the caller owns. Strides count elements.
struct Tensor {
  static constexpr int max_rank = 16;

  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  int rank = 0;
  std::array<int64_t, max_rank> shape{};
  std::array<int64_t, max_rank> strides{};

  Tensor() = default;

  /// With no strides given, the tensor is row-major and dense.
  Tensor(void* data, DType dtype, Device device, std::span<const int64_t> shape, std::span<const int64_t> strides = {});
  Tensor(void* data, DType dtype, Device device, std::initializer_list<int64_t> shape,
         std::initializer_list<int64_t> strides = {})
      : Tensor(data, dtype, device, std::span(shape), std::span(strides)) {}

  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] bool is_contiguous() const;
};

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace tegula
