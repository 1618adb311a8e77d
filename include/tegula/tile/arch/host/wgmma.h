// The host's twin of sm90/wgmma.h. Lanes only note their products; the warpgroup meets at the commit, which computes
// them aside and leaves poison in the accumulators until the wait.
#pragma once

#include <utility>

#include "tegula/math/formats.h"
#include "tegula/tile/arch/host/matrix.h"

namespace tegula::tile {
namespace host {

inline Warpgroup& warpgroup_of(const Warp& warp) {
  require_all_lanes(warp);
  std::vector<Warpgroup>& groups = warp.block->warpgroups;
  if (warp.index / 4 >= std::ssize(groups)) fault({warp.collective->name, " needs a whole warpgroup of four warps"});
  return groups[warp.index / 4];
}

/// One byte of each two. A product of e4m3 factors is the sum of those of their even and their odd bytes.
template <int Which>
struct ByteOfPair {
  e4m3 bytes[2];

  friend float to_float(ByteOfPair pair) { return tegula::to_float(pair.bytes[Which]); }
};

/// Reads rows `first` to `end` of an operand in shared memory into [16 summed][stride].
template <class T>
void read_factor(float* matrix, int stride, int first, int end, uint64_t descriptor, bool transposed,
                 const Agent& agent) {
  const auto field = [&](int bit) { return static_cast<int>(descriptor >> bit & 0x3fff) << 4; };
  const int swizzle = descriptor >> 62 == 0 ? 16 : 256 >> (descriptor >> 62);
  const int start = field(0);
  const int leading = field(16);
  const int strided = field(32);
  const auto read = [&](int address, float* target, ptrdiff_t step) {
    T piece[8];
    read_shared(*self->block, {swizzled(address, swizzle)}, piece, 16, agent, "wgmma");
    for (int i = 0; i < 8; ++i) target[i * step] = to_float(piece[i]);
  };
  const int k_step = swizzle == 16 ? leading : transposed ? strided : 16;  // Between the halves of the summed axis.
  for (int top = first; top < end; top += 8) {
    const bool in_panels = transposed && swizzle > 16;
    const int corner = start + (in_panels ? 2 * top / swizzle * leading + 2 * top % swizzle : top / 8 * strided);
    for (int k = 0; k < 16; k += 8) {
      for (int line = 0; line < 8; ++line) {
        const int at = transposed ? (k + line) * stride + top : k * stride + top + line;
        read(corner + k / 8 * k_step + line * swizzle, matrix + at, transposed ? 1 : stride);
      }
    }
  }
}

/// The values behind the accumulator of the warpgroup's product `number`.
inline HeldSums& hold_sums(Warpgroup& group, Thread* threads, size_t number) {
  const Product& product = threads[0].products[number];
  for (HeldSums& held : group.sums) {
    if (held.registers[0] == product.sums && held.width == product.width) return held;
  }
  HeldSums& held = group.sums.emplace_back();
  held.width = product.width;
  held.values.resize(size_t{64} * held.width);
  for (int thread = 0; thread < group_lanes; ++thread) {
    held.registers[thread] = threads[thread].products[number].sums;
    for_each_sum_pair(held.registers[thread], &held.values[thread / warp_lanes * size_t{16} * held.width], held.width,
                      thread % warp_lanes, [](float* pair, float* place) {
                        std::memcpy(place, pair, 8);
                        std::memset(pair, poison, 8);
                      });
  }
  return held;
}

/// `common` is what all four warps know: each reads all of b, but only its own rows of a.
template <class T>
void compute_product(Warpgroup& group, Warp* warps, size_t number, const Clock& common) {
  Thread* threads = warps[0].threads;
  const Product& product = threads[0].products[number];
  HeldSums& held = hold_sums(group, threads, number);
  held.group = group.groups.open();
  if (!product.add && !std::same_as<T, ByteOfPair<1>>) std::ranges::fill(held.values, 0.0F);

  const Access mark{held.group, group.actor};
  float a[16 * 64];
  float b[16 * 256];
  read_factor<T>(b, held.width, 0, held.width, product.b, product.transpose_b, {common, mark, mark, true});
  for (int warp = 0; warp < 4; ++warp) {
    const int top = 16 * warp;
    if (product.a_in_registers) {
      for (int lane = 0; lane < warp_lanes; ++lane) {
        spread_factor<T>(a + top, 64, lane, warps[warp].threads[lane].products[number].a_words.data(), 4);
      }
    } else {
      read_factor<T>(a, 64, top, top + 16, product.a, product.transpose_a, {warps[warp].known, mark, mark, true});
    }
    multiply_strip(&held.values[static_cast<size_t>(top) * held.width], a + top, 64, b, held.width);
  }
}

inline bool commit_in_warpgroup(Warp& last) {
  Warpgroup& group = warpgroup_of(last);
  if (++group.arrived < 4) return false;
  group.arrived = 0;
  Block& block = *last.block;
  if (group.actor == 0) group.actor = block.cluster->add_actor({ActorInfo::products, block.index, last.index / 4});
  Warp* warps = &last - last.index % 4;
  const std::span threads(warps[0].threads, group_lanes);
  const std::vector<Product>& products = threads[0].products;
  for (const Thread& thread : threads) {
    const auto same = [](const Product& x, const Product& y) { return x.a == y.a && x.b == y.b && x.add == y.add; };
    if (!std::ranges::equal(thread.products, products, same)) {
      fault({"divergence: threads ", threads[0].index, " and ", thread.index, " commit different products"});
    }
  }

  Clock common = warps[0].known;
  for (int warp = 1; warp < 4; ++warp) common.intersect(warps[warp].known);
  for (size_t number = 0; number < products.size(); ++number) {
    if (products[number].is_e4m3) {
      compute_product<ByteOfPair<0>>(group, warps, number, common);
      compute_product<ByteOfPair<1>>(group, warps, number, common);
    } else {
      (products[number].is_bf16 ? compute_product<bf16> : compute_product<f16>)(group, warps, number, common);
    }
  }
  ++group.groups.committed;
  for (Thread& thread : threads) thread.products.clear();
  for (int warp = 0; warp < 4; ++warp) wake(warps[warp], warps[warp].live);
  return false;
}

/// Gives one warp its rows of the accumulators that are due.
inline bool wait_in_warp(Warp& warp) {
  Warpgroup& group = warpgroup_of(warp);
  const uint32_t last = group.groups.all_but(first_operands<int>(warp));
  if (last > 0) warp.known.raise(group.actor, last);
  const int first = warp.index % 4 * warp_lanes;
  for (HeldSums& held : group.sums) {
    if (held.group > last || held.registers[first] == nullptr) continue;
    for (int lane = 0; lane < warp_lanes; ++lane) {
      float* strip = &held.values[warp.index % 4 * size_t{16} * held.width];
      for_each_sum_pair(std::exchange(held.registers[first + lane], nullptr), strip, held.width, lane,
                        [](float* pair, const float* place) {
                          if (std::bit_cast<int32_t>(pair[0]) != -1 || std::bit_cast<int32_t>(pair[1]) != -1) {
                            fault({"race: an accumulator was written, or left its scope, before wait_products"});
                          }
                          std::memcpy(pair, place, 8);
                        });
    }
  }
  std::erase_if(group.sums, [](const HeldSums& held) {
    return std::ranges::all_of(held.registers, [](const float* lane) { return lane == nullptr; });
  });
  return true;
}

struct RegisterChange {
  int count;
  bool grows;
};

/// A block has only the registers that it started with, so a warp that wants more waits until others give some up.
inline bool change_registers(Warp& warp) {
  warpgroup_of(warp);
  const auto [count, grows] = first_operands<RegisterChange>(warp);
  if (count % 8 != 0 || count < 24 || count > 256 || (grows ? count < warp.registers : count > warp.registers)) {
    fault({"a thread with ", warp.registers, " registers cannot ", grows ? "grow" : "shrink", " to ", count});
  }
  Block& block = *warp.block;
  block.short_of_registers.insert(block.short_of_registers.begin(), &warp);
  std::erase_if(block.short_of_registers, [&](Warp* waiting) {
    const int more = first_operands<RegisterChange>(*waiting).count - waiting->registers;
    if (more > block.spare_registers) return false;
    block.spare_registers -= more;
    waiting->registers += more;
    wake(*waiting, waiting->live);
    return true;
  });
  return false;
}

inline constexpr Collective product_commit{"commit_products", commit_in_warpgroup};
inline constexpr Collective product_wait{"wait_products", wait_in_warp};
inline constexpr Collective register_change{"a register count of", change_registers};

[[gnu::noinline]] inline void note_product(const Product& product) { self->products.push_back(product); }

}  // namespace host

namespace arch {

inline void pin(float& /*value*/) {}
inline void pin(uint32_t& /*value*/) {}

inline void wgmma_fence() {}
inline void wgmma_commit() { host::converge(host::product_commit); }

template <int Pending>
void wgmma_wait() {
  int pending = Pending;
  host::converge(host::product_wait, &pending);
}

template <Half T, int Width, bool TransposeA, bool TransposeB>
void wgmma(float* sums, MatrixDescriptor a, MatrixDescriptor b, bool add) {
  host::note_product({sums, {}, a.bits, b.bits, Width, std::same_as<T, bf16>, false, TransposeA, TransposeB, add});
}

template <Half T, int Width, bool TransposeB>
void wgmma(float* sums, uint32_t* a, MatrixDescriptor b, bool add) {
  host::note_product(
      {sums, {a[0], a[1], a[2], a[3]}, 0, b.bits, Width, std::same_as<T, bf16>, true, false, TransposeB, add});
}

template <int Width>
void wgmma_e4m3(float* sums, MatrixDescriptor a, MatrixDescriptor b, bool add) {
  host::note_product({sums, {}, a.bits, b.bits, Width, false, false, false, false, add, true});
}

}  // namespace arch

template <int Count>
void shrink_registers() {
  host::RegisterChange change{Count, false};
  host::converge(host::register_change, &change, Count);
}

template <int Count>
void grow_registers() {
  host::RegisterChange change{Count, true};
  host::converge(host::register_change, &change, Count);
}

}  // namespace tegula::tile
