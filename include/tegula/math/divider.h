// Division by a number that is known before a kernel starts, as a product and a shift.
#pragma once

#include <bit>
#include <cstdint>

#include "tegula/math/qualifiers.h"

namespace tegula {

/// Exact for dividends from 0, and divisors from 1, up to `most`.
class Divider {
 public:
  static constexpr int64_t most = 0x7fffffff;

  struct Result {
    int quotient;
    int remainder;
  };

  Divider() = default;

  explicit Divider(int64_t divisor)
      : divisor_(static_cast<int>(divisor)),
        shift_(static_cast<int>(std::bit_width(static_cast<uint32_t>(divisor - 1)))),
        factor_(static_cast<uint32_t>((((int64_t{1} << shift_) - divisor) << 32) / divisor + 1)) {}

  [[nodiscard]] TEGULA_HOST_DEVICE int divisor() const { return divisor_; }

  [[nodiscard]] TEGULA_HOST_DEVICE int quotient(int dividend) const {
    const auto value = static_cast<uint32_t>(dividend);
    return static_cast<int>((static_cast<uint32_t>(uint64_t{value} * factor_ >> 32) + value) >> shift_);
  }

  [[nodiscard]] TEGULA_HOST_DEVICE Result divide(int dividend) const {
    const int whole = quotient(dividend);
    return {whole, dividend - whole * divisor_};
  }

 private:
  int divisor_ = 1;
  int shift_ = 0;
  uint32_t factor_ = 1;
};

}  // namespace tegula
