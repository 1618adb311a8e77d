#include "runtime/partial_sums.h"

#include "runtime/threads.h"

namespace tegula {

void PartialSums::add_up_on_cpu() const {
  parallel_for(lines(), 1.0 * parts * lines() * channels, [&](int64_t task, int /*thread*/) {
    const auto index = static_cast<int>(task);
    for (int channel = 0; channel < channels; ++channel) {
      float total = 0;
      for (int part = 0; part < parts; ++part) total += line(part, index)[channel];
      store_total(total, index, channel);
    }
  });
}

}  // namespace tegula
