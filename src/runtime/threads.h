// CPU threads. OpenMP's pool is PyTorch's too, so torch.set_num_threads applies.
#pragma once

#include <cstdint>
#include <functional>

namespace tegula {

/// The most threads that `parallel_for` uses when called from this thread.
int thread_count();

/// Calls `task(index, thread)` for each index below `count`, in no fixed order; `thread` is below `thread_count()`.
/// `nanoseconds` is a rough time for all the tasks on one thread: work too small to share stays on the caller's.
/// Tasks must not throw.
void parallel_for(int64_t count, double nanoseconds, const std::function<void(int64_t, int)>& task);

}  // namespace tegula
