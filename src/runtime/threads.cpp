#include "runtime/threads.h"

#include <algorithm>

#include <omp.h>

namespace tegula {

int thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, double nanoseconds, const std::function<void(int64_t, int)>& task) {
  constexpr double least_share = 4000;  // Waking a thread and joining it take a few microseconds.
  const auto useful = static_cast<int64_t>(std::min<double>(nanoseconds / least_share, thread_count()));
  if (std::min(count, useful) <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  // The whole team starts even for few tasks: libgomp ends and recreates threads whenever the team's size changes.
#pragma omp parallel for schedule(dynamic)
  for (int64_t index = 0; index < count; ++index) task(index, omp_get_thread_num());
}

}  // namespace tegula
