#pragma once

#include <stdexcept>

namespace tegula {

/// An argument is illegal, or no kernel takes the call. Thrown before anything is written.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The GPU runtime refused a query or a launch.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tegula
