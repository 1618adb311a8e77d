// Runs of bytes in registers, moved to and from global memory at any alignment with few and wide accesses.
#pragma once

#include <cstddef>

#include "tegula/tile/warp.h"

namespace tegula::tile {

/// Bytes in the order that they have in memory.
template <int Bytes>
using Packet = Vector<uint32_t, Bytes / 4>;

/// The bytes of a tensor, from its lowest to past its highest. A wide load may read any of them.
struct Extent {
  const std::byte* begin;
  const std::byte* end;
};

/// How far an address lies past a multiple of `bytes`, which is a power of two.
TEGULA_HOST_DEVICE int misalignment(const void* address, int bytes) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address)) & (bytes - 1);
}

/// The packet that starts `offset` bytes into `low` and goes on into `high`. `offset` is below the size of `high`.
template <int Words, int HighWords>
TEGULA_DEVICE Vector<uint32_t, Words> shift_bytes(Vector<uint32_t, Words> low, Vector<uint32_t, HighWords> high,
                                                  int offset) {
  uint32_t words[Words + HighWords];
  TEGULA_UNROLL
  for (int i = 0; i < Words + HighWords; ++i) words[i] = i < Words ? low[i] : high[i - Words];
  TEGULA_UNROLL
  for (int step = HighWords / 2; step > 0; step /= 2) {
    TEGULA_UNROLL
    for (int i = 0; i < Words + HighWords; ++i) {
      if (i < Words + step && (offset & 4 * step) != 0) words[i] = words[i + step];
    }
  }
  TEGULA_UNROLL
  for (int i = 0; i < Words; ++i) low[i] = permute_bytes(words[i], words[i + 1], 0x3210 + 0x1111 * (offset & 3));
  return low;
}

/// Joins `Count` elements of `Size` bytes, of which `element(i)` gives each as an unsigned integer.
template <int Size, int Count, class Element>
TEGULA_DEVICE Packet<Size * Count> join_elements(Element element) {
  Packet<Size * Count> packet{};
  TEGULA_UNROLL
  for (int i = 0; i < Count; ++i) packet[i * Size / 4] += uint32_t{element(i)} << (i * Size % 4 * 8);
  return packet;
}

/// `source` is aligned to the packet's size, or to 16 bytes if that is less.
template <int Bytes>
TEGULA_DEVICE Packet<Bytes> load_aligned(const std::byte* source) {
  constexpr int access = Bytes < 16 ? Bytes : 16;
  Packet<Bytes> packet;
  TEGULA_UNROLL
  for (int first = 0; first < Bytes; first += access) {
    const auto part = load_global(reinterpret_cast<const Packet<access>*>(source + first));
    TEGULA_UNROLL
    for (int i = 0; i < access / 4; ++i) packet[first / 4 + i] = part[i];
  }
  return packet;
}

/// The first `count` of `Count` elements of `Size` bytes that lie `step` bytes apart, and then zeros. Neighbours come
/// from the aligned accesses that cover them, as far as those lie inside `extent`.
template <int Size, int Count>
TEGULA_DEVICE Packet<Size * Count> load_packet(const std::byte* source, int count, Extent extent, int64_t step = Size) {
  constexpr int bytes = Size * Count;
  constexpr int access = bytes < 16 ? bytes : 16;
  const int skew = misalignment(source, access);
  if (skew == 0 && count == Count && step == Size) return load_aligned<bytes>(source);
  if (count == 0) return {};

  const std::byte* start = source - skew;
  if (step != Size || start < extent.begin || start + bytes + access > extent.end) {
    return join_elements<Size, Count>([&](int i) {
      return i < count ? load_global(reinterpret_cast<const Unsigned<Size>*>(source + i * step)) : Unsigned<Size>{};
    });
  }
  auto packet = shift_bytes(load_aligned<bytes>(start), load_aligned<access>(start + bytes), skew);
  if (count < Count) {
    TEGULA_UNROLL
    for (int i = 0; i < bytes / 4; ++i) {
      const int bits = 8 * (count * Size - 4 * i);
      packet[i] &= bits >= 32 ? ~0U : bits <= 0 ? 0 : (1U << bits) - 1;
    }
  }
  return packet;
}

/// Stores the first `bytes` of a packet, and touches nothing else. They and `target` are multiples of `Size` bytes.
template <int Size = 1, int Words>
TEGULA_DEVICE void store_packet(std::byte* target, Vector<uint32_t, Words> packet, int bytes) {
  if (bytes == 4 * Words && misalignment(target, 4 * Words) == 0) {
    store_global(reinterpret_cast<decltype(packet)*>(target), packet);
    return;
  }
  if (bytes == 0) return;

  // Accesses grow until the address is aligned, and then shrink to fit what is left.
  const auto put = [&](int size) {
    if (size == 1) store_global(reinterpret_cast<uint8_t*>(target), static_cast<uint8_t>(packet[0]));
    if (size == 2) store_global(reinterpret_cast<uint16_t*>(target), static_cast<uint16_t>(packet[0]));
    if (size == 4) store_global(reinterpret_cast<uint32_t*>(target), packet[0]);
    if (size == 8) store_global(reinterpret_cast<Packet<8>*>(target), {packet[0], packet[1 % Words]});
    TEGULA_UNROLL
    for (int i = 0; i < Words; ++i) {
      const uint32_t next = packet[(i + (size + 3) / 4) % Words];
      packet[i] = size >= 4 ? next : permute_bytes(packet[i], next, 0x3210 + 0x1111 * size);
    }
    target += size;
    bytes -= size;
  };
  TEGULA_UNROLL
  for (int size = Size; size < 4 * Words; size *= 2) {
    if (misalignment(target, 2 * size) != 0 && bytes >= size) put(size);
  }
  TEGULA_UNROLL
  for (int size = 2 * Words; size >= Size; size /= 2) {
    if (bytes >= size) put(size);
  }
}

/// Stores a whole packet's bytes before the next multiple of its size if `front`, and those from there on if `back`.
/// It takes a third of the instructions of `store_packet`, but more accesses.
template <int Size, int Words>
TEGULA_DEVICE void store_ends(std::byte* target, Vector<uint32_t, Words> packet, bool front, bool back) {
  const int head = -misalignment(target, 4 * Words) & (4 * Words - 1);
  const int loose = Size == 4 ? 0 : head % 4;  // Bytes before the first aligned word.
  TEGULA_UNROLL
  for (int i = 0; i < Words; ++i) {
    const uint32_t word = permute_bytes(packet[i], packet[(i + 1) % Words], 0x3210 + 0x1111 * loose);
    if ((i < head / 4 ? front : back) && (i < Words - 1 || loose == 0)) {
      store_global(reinterpret_cast<uint32_t*>(target + loose) + i, word);
    }
  }
  TEGULA_UNROLL
  for (int first = 0, last = Size; last < 4; first += Size, last += Size) {
    using Element = Unsigned<Size>;
    if (front && first < loose) {
      store_global(reinterpret_cast<Element*>(target + first), static_cast<Element>(packet[0] >> 8 * first));
    }
    if (back && loose != 0 && last >= loose) {
      store_global(reinterpret_cast<Element*>(target + 4 * (Words - 1) + last),
                   static_cast<Element>(packet[Words - 1] >> 8 * last));
    }
  }
}

/// `store_packet` for every lane of a warp at once. Where the whole packets of neighbouring lanes touch in memory,
/// they exchange bytes and store aligned, so only the two ends of each such stretch take narrow stores.
template <int Size = 1, int Words>
TEGULA_DEVICE void store_packets(std::byte* target, Vector<uint32_t, Words> packet, int bytes) {
  constexpr int whole = 4 * Words;
  const int head = -misalignment(target, whole) & (whole - 1);
  const bool straddles = bytes == whole && head != 0;
  if (ballot(straddles) != 0) {
    const int next_lane = (lane_index() + 1) % warp_size;
    const uint64_t address = straddles ? reinterpret_cast<uintptr_t>(target) : 0;
    const bool takes_next = shuffle(address, next_lane) == address + whole;
    const bool is_taken = shuffle(int{takes_next}, (lane_index() + warp_size - 1) % warp_size) != 0;
    decltype(packet) next;
    TEGULA_UNROLL
    for (int i = 0; i < Words; ++i) next[i] = shuffle(packet[i], next_lane);
    if (takes_next) store_global(reinterpret_cast<decltype(packet)*>(target + head), shift_bytes(packet, next, head));
    store_ends<Size>(target, packet, straddles && !is_taken, straddles && !takes_next);
  }
  if (!straddles) store_packet<Size>(target, packet, bytes);
}

}  // namespace tegula::tile
