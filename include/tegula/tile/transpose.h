// A block transpose through shared memory, without bank conflicts.
#pragma once

#include "tegula/tile/packet.h"

namespace tegula::tile {

/// A matrix that is written by rows, in pieces of 16 bytes, and read down its columns, in runs of `Run` elements.
/// Fill it with `load_async`, or with `store`; then synchronize the threads, and call `for_each_run`.
///
/// A thread reads one 32-bit word from each of `Run` rows, and transposes that block in its registers. Eight
/// neighbouring lanes take blocks that lie below each other, so a row's pieces are permuted by its run's number.
template <class T, int Rows, int Columns, int Run = 16 / sizeof(T)>
struct TransposeTile {
  static constexpr int size = sizeof(T);
  static_assert(size == 1 || size == 2 || size == 4, "a transpose tile's elements have 1, 2 or 4 bytes");
  static_assert(Run * size % 4 == 0 && (Run & (Run - 1)) == 0, "a run is a power of two, and at least 4 bytes");
  static_assert(Rows > 0 && Rows % (8 * Run) == 0, "a transpose tile's rows must be a multiple of 8 runs");
  static_assert(Columns > 0 && Columns * size % 128 == 0, "a transpose tile's row must be a multiple of 128 bytes");

  using Element = T;
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;
  static constexpr int panel_columns = Columns;
  static constexpr int bytes = Rows * Columns * size;

  Shared base;  ///< Aligned to 16 bytes.

  [[nodiscard]] TEGULA_DEVICE Shared at(unsigned row, unsigned column) const {
    return base + static_cast<int>(row * Columns * size + (column * size ^ row / Run % 8 * 16));
  }

  /// Stores neighbours in a row. They start and end at multiples of 16 bytes.
  template <int Words>
  TEGULA_DEVICE void store(int row, int column, const Vector<uint32_t, Words>& packet) const {
    static_assert(Words % 4 == 0, "a transpose tile is written in pieces of 16 bytes");
    TEGULA_UNROLL
    for (int i = 0; i < Words; i += 4) {
      store_shared(at(row, column + i * 4 / size), Packet<16>{packet[i], packet[i + 1], packet[i + 2], packet[i + 3]});
    }
  }

  /// Deals the runs to `Threads` threads, and calls `visit(row, column, packet)` with the top of each of this thread's
  /// runs, and its elements. All threads make the same number of calls. In each call, every eight neighbouring lanes
  /// have runs that follow each other down one column. `visit` is inlined once.
  template <int Threads, class Visit>
  TEGULA_DEVICE void for_each_run(int thread, Visit visit) const {
    constexpr unsigned row_words = Columns * size / 4;
    constexpr unsigned blocks = Rows / Run * row_words;
    static_assert(Threads % warp_size == 0 && blocks % Threads == 0, "whole warps must share a transpose tile evenly");

    TEGULA_NO_UNROLL
    for (unsigned block = thread; block < blocks; block += Threads) {
      const auto row = static_cast<int>((block / (8 * row_words) * 8 + block % 8) * Run);
      const auto column = static_cast<int>(block / 8 % row_words * (4 / size));
      const Shared top = at(row, column);
      uint32_t words[Run];
      TEGULA_UNROLL
      for (int i = 0; i < Run; ++i) words[i] = load_shared<uint32_t>(top + i * Columns * size);
      TEGULA_NO_UNROLL
      for (int place = 0; place < 4 / size; ++place) visit(row, column + place, pick(words, place));
    }
  }

 private:
  /// Element `place` of each word.
  TEGULA_DEVICE static Packet<Run * size> pick(const uint32_t (&words)[Run], int place) {
    Packet<Run * size> packet;
    TEGULA_UNROLL
    for (int i = 0; i < Run * size / 4; ++i) {
      if constexpr (size == 4) {
        packet[i] = words[i];
      } else if constexpr (size == 2) {
        packet[i] = permute_bytes(words[2 * i], words[2 * i + 1], 0x5410 + 0x2222 * place);
      } else {
        const uint32_t both = 0x40 + 0x11 * place;
        packet[i] = permute_bytes(permute_bytes(words[4 * i], words[4 * i + 1], both),
                                  permute_bytes(words[4 * i + 2], words[4 * i + 3], both), 0x5410);
      }
    }
    return packet;
  }
};

}  // namespace tegula::tile
