// What lets one test run on a GPU and on the host target: memory that both sides can reach, and a launch that waits.
#pragma once

#include <cstring>
#include <random>
#include <span>

#include <gtest/gtest.h>

#include "tegula/tile/tile.h"

namespace tegula::tile {
namespace harness {

#ifdef __CUDACC__
inline bool has_device() {
  int major = 0;
  if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess) return false;
  return !TEGULA_NEEDS_HOPPER || major == 9;
}

// In whole pieces of 16 bytes, since compute-sanitizer counts a part-filled `copy_async` at its full size.
inline void* allocate(size_t bytes) {
  void* data = nullptr;
  arch::check_status(cudaMallocHost(&data, (bytes / 16 + 1) * 16), "allocating");
  return data;
}

inline void release(void* data) { cudaFreeHost(data); }

inline void finish() { arch::check_status(cudaDeviceSynchronize(), "running a kernel"); }
#elif defined(__HIP__)
inline bool has_device() {
  int devices = 0;
  return hipGetDeviceCount(&devices) == hipSuccess && devices > 0;
}

inline void* allocate(size_t bytes) {
  void* data = nullptr;
  arch::check_status(hipHostMalloc(&data, bytes, hipHostMallocDefault), "allocating");
  return data;
}

inline void release(void* data) { static_cast<void>(hipHostFree(data)); }

inline void finish() { arch::check_status(hipDeviceSynchronize(), "running a kernel"); }
#else
inline bool has_device() { return true; }

inline void* allocate(size_t bytes) {
  auto* data = static_cast<std::byte*>(std::aligned_alloc(256, (bytes / 256 + 1) * 256));
  host::emulator.memory.emplace_back(data, bytes);
  return data;
}

inline void release(void* data) {
  std::erase_if(host::emulator.memory, [&](auto region) { return region.data() == data; });
  std::free(data);
}

inline void finish() {}
#endif

/// Only the host target counts bank conflicts, and it knows only NVIDIA's banks.
template <class Work>
void expect_no_conflicts(Work work) {
#if defined(__CUDACC__) || TEGULA_CDNA
  work();
#else
  host::emulator.banks = {};
  host::emulator.count_banks = true;
  work();
  host::emulator.count_banks = false;
  EXPECT_GT(host::emulator.banks.passes, 0);
  EXPECT_EQ(host::emulator.banks.conflicts, 0);
#endif
}

}  // namespace harness

/// Global memory that a test reads and writes directly. It starts with every bit set.
template <class T>
class Buffer : public std::span<T> {
 public:
  explicit Buffer(size_t count) : std::span<T>(static_cast<T*>(harness::allocate(count * sizeof(T))), count) {
    std::memset(this->data(), 0xff, this->size_bytes());
  }

  /// Element i is `element(i)`.
  template <class Element>
  Buffer(size_t count, Element element) : Buffer(count) {
    for (size_t i = 0; i < count; ++i) (*this)[i] = static_cast<T>(element(static_cast<int>(i)));
  }

  ~Buffer() { harness::release(this->data()); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
};

/// Random integers from -8 to 8, whose products and sums are exact.
template <class T>
auto small_integers(unsigned seed) {
  return [random = std::mt19937(seed)](int) mutable { return from_float<T>(static_cast<float>(random() % 17) - 8); };
}

inline auto random_bits(unsigned seed) {
  return [random = std::mt19937(seed)](int /*index*/ = 0) mutable { return random(); };
}

template <class Kernel>
void run(const Kernel& kernel, const Launch& shape = {}) {
  launch(kernel, shape);
  harness::finish();
}

template <class Kernel>
void run_without_conflicts(const Kernel& kernel, const Launch& shape) {
  harness::expect_no_conflicts([&] { run(kernel, shape); });
}

template <bool Flip, class Tile>
TEGULA_DEVICE auto flipped(Tile tile) {
  if constexpr (Flip) {
    return transposed(tile);
  } else {
    return tile;
  }
}

/// Fills a shared tile from a dense matrix of its shape, for all threads of the block.
template <int Threads, class Tile>
TEGULA_DEVICE void fill_tile(Tile tile, const typename Tile::Element* source) {
  using Source = Window<const typename Tile::Element>;
  load_async<Threads>(tile, Source{source, Tile::columns, Tile::rows, Tile::columns}, thread_index());
  commit_copies();
  wait_copies();
#if !TEGULA_CDNA && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900)
  fence_shared_for_async();
#endif
  sync_block();
}

/// The reverse, after whatever any thread of the block wrote.
template <int Threads, class Tile>
TEGULA_DEVICE void drain_tile(typename Tile::Element* target, Tile tile) {
  sync_block();
  store<Threads>(Window<typename Tile::Element>{target, Tile::columns, Tile::rows, Tile::columns}, tile,
                 thread_index());
}

class KernelTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!harness::has_device()) GTEST_SKIP() << "no GPU that runs this";
  }
};

}  // namespace tegula::tile
