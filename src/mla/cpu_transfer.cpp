// The CPU kernels of mla_write and mla_gather.
#include <cstring>

#include "mla/transfer.h"
#include "runtime/threads.h"

namespace tegula::mla {
namespace {

struct HostMemory {
  template <class T>
  static T load(const std::byte* source) {
    T value;
    std::memcpy(&value, source, sizeof(T));
    return value;
  }

  template <class T>
  static void store(std::byte* target, const T& value) {
    std::memcpy(target, &value, sizeof(T));
  }
};

template <class Format>
void write_row(const Transfer& transfer, int token, int kv_head) {
  const cache::Row row = transfer.row_of<Format>(token, kv_head);
  for (int first = 0; row && first < transfer.width; first += group_runs<Format> * run_columns) {
    const int count = std::min(group_runs<Format>, ceil_div(transfer.width - first, run_columns));
    const auto mover = [&](int i) {
      return RunMover<Format, HostMemory>{transfer, token, kv_head, first + i * run_columns};
    };
    Run runs[group_runs<Format>];
    uint32_t rank = 0;
    for (int i = 0; i < count; ++i) {
      runs[i] = mover(i).load_values();
      rank = std::max(rank, top_rank(runs[i]));
    }
    for (int i = 0; i < count; ++i) mover(i).encode(row, runs[i], rank);
  }
}

template <class Format>
void gather_row(const Transfer& transfer, int token, int kv_head) {
  const cache::Row row = transfer.row_of<Format>(token, kv_head);
  for (int first = 0; first < transfer.width; first += run_columns) {
    const RunMover<Format, HostMemory> mover{transfer, token, kv_head, first};
    mover.store_values(row ? mover.decode(row) : Run{});
  }
}

template <bool Writes>
void run_on_cpu(const Transfer& transfer, const Resources& /*resources*/) {
  constexpr int task_tokens = 16;
  with_format_of(transfer, [&]<class Format>() {
    const double nanoseconds = 2.0 * transfer.tokens * transfer.kv_heads * transfer.width;
    parallel_for(ceil_div(transfer.tokens, task_tokens), nanoseconds, [&](int64_t task, int /*thread*/) {
      const int first = static_cast<int>(task) * task_tokens;
      for (int token = first; token < std::min(first + task_tokens, transfer.tokens); ++token) {
        for (int kv_head = 0; kv_head < transfer.kv_heads; ++kv_head) {
          (Writes ? write_row<Format> : gather_row<Format>)(transfer, token, kv_head);
        }
      }
    });
  });
}

}  // namespace

const Kernel<Transfer> write_cpu{.name = "cpu", .device = DeviceKind::cpu, .run = run_on_cpu<true>};
const Kernel<Transfer> gather_cpu{.name = "cpu", .device = DeviceKind::cpu, .run = run_on_cpu<false>};

}  // namespace tegula::mla
