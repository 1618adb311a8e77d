#include "runtime/partial_sums.h"

#include <algorithm>

#include "tegula/math/integer.h"

#include "runtime/threads.h"

namespace tegula {

void PartialSums::add_up_on_cpu() const {
  constexpr int task_channels = 512;
  const int blocks = ceil_div(channels, task_channels);
  parallel_for(int64_t{lines()} * blocks, (1 + 0.1 * parts) * lines() * channels, [&](int64_t task, int /*thread*/) {
    const auto index = static_cast<int>(task / blocks);
    const int first = static_cast<int>(task % blocks) * task_channels;
    const int count = std::min(task_channels, channels - first);
    float totals[task_channels] = {};
    for (int part = 0; part < parts; ++part) {
      const float* sums = line(part, index) + first;
      for (int i = 0; i < count; ++i) totals[i] += sums[i];
    }
    const PartialSums own = *this;  // So that the compiler sees that no store changes it.
    for (int i = 0; i < count; ++i) own.store_total(totals[i], index, first + i);
  });
}

}  // namespace tegula
