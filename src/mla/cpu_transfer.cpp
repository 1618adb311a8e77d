// The CPU kernels of mla_write and mla_gather.
#include <cstring>

#include "cpu/vector.h"
#include "mla/transfer.h"
#include "runtime/threads.h"

namespace tegula::mla::inline TEGULA_CPU_LEVEL {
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

  // These loops have no branches, and vectorize.
  template <class T, class Value>
  static Words<T> encode(Value value) {
    std::array<T, run_columns> codes;
#pragma GCC unroll 1
    for (int i = 0; i < run_columns; ++i) codes[i] = from_float<T>(value(i));
    if constexpr (width_of<T> == 4) {
      std::array<uint8_t, run_columns / 2> bytes;
      for (int i = 0; i < run_columns / 2; ++i) bytes[i] = codes[2 * i].bits | codes[2 * i + 1].bits << 4;
      return std::bit_cast<Words<T>>(bytes);
    } else {
      return std::bit_cast<Words<T>>(codes);
    }
  }

  template <class T>
  static Run decode(const Words<T>& words, float scale = 1) {
    Run run;
    if constexpr (width_of<T> == 4) {
#pragma GCC unroll 1
      for (int i = 0; i < run_columns; ++i) run[i] = T::decode((i < 8 ? words[0] : words[1]) >> i % 8 * 4) * scale;
    } else {
      const auto codes = std::bit_cast<std::array<T, run_columns>>(words);
#pragma GCC unroll 1
      for (int i = 0; i < run_columns; ++i) run[i] = to_float(codes[i]) * scale;
    }
    return run;
  }
};

template <class Format>
[[gnu::flatten]] void write_row(const Transfer& transfer, int token, int kv_head) {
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
[[gnu::flatten]] void gather_row(const Transfer& transfer, int token, int kv_head) {
  const cache::Row row = transfer.row_of<Format>(token, kv_head);
  for (int first = 0; first < transfer.width; first += run_columns) {
    const RunMover<Format, HostMemory> mover{transfer, token, kv_head, first};
    mover.store_values(row ? mover.decode(row) : Run{});
  }
}

void run_on_cpu(const Transfer& transfer, const Resources& /*resources*/) {
  constexpr int task_tokens = 16;
  with_format_of(transfer, [&]<class Format>() {
    const double nanoseconds = 1.0 * transfer.tokens * transfer.kv_heads * transfer.width;
    parallel_for(ceil_div(transfer.tokens, task_tokens), nanoseconds, [&](int64_t task, int /*thread*/) {
      const int first = static_cast<int>(task) * task_tokens;
      for (int token = first; token < std::min(first + task_tokens, transfer.tokens); ++token) {
        for (int kv_head = 0; kv_head < transfer.kv_heads; ++kv_head) {
          (transfer.gathers ? gather_row<Format> : write_row<Format>)(transfer, token, kv_head);
        }
      }
    });
  });
}

constexpr Kernel<Transfer> entry{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = run_on_cpu};

}  // namespace
}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL

template <>
const tegula::Kernel<tegula::mla::Transfer>* tegula::cpu::kernel<tegula::mla::Transfer, tegula::cpu::level>() {
  return &mla::entry;
}
