// Checks of the norm's options, for its front and the mixer's.
#pragma once

#include "runtime/check.h"

namespace tegula::norm {

inline void check_options(std::string_view operation, std::string_view size_name, int64_t group_size, int channels,
                          float eps) {
  if (group_size <= 0 || channels % group_size != 0) {
    refuse(operation, size_name, " must divide the ", channels, " channels, found ", group_size);
  }
  if (!(eps >= 0)) refuse(operation, "eps must not be negative, found ", eps);
}

}  // namespace tegula::norm
