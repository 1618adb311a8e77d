// Whether work is being recorded into a graph. Each source in runtime/device/ defines this.
#pragma once

namespace tegula {

/// `stream` belongs to the current device.
bool is_capturing(void* stream);

}  // namespace tegula
