// The product of keys and queries. Query rows go in bands of two vectors. In a last band of fewer rows, a vector holds
// two or four neighbouring words of each, so that its lanes are still full.
#pragma once

#include <algorithm>
#include <functional>

#include "mla/cpu_keys.h"

namespace tegula::mla::inline TEGULA_CPU_LEVEL {

constexpr int band_rows = 2 * lanes;

/// The sums of a few keys with one band. A step takes `Step` words of a key, and `Vectors` of the band.
template <int Step, int Vectors>
struct BandTile {
  static constexpr int step_words = Step;
  static constexpr int vectors = Vectors;
  static constexpr int vector_rows = lanes / Step;
  static constexpr int keys = Vectors == 3 ? 4 : std::min(8, cpu::registers / 2 / Vectors);

  Floats sums[keys][Vectors] = {};

  /// Adds the words from `first` up to `end`, of which the first is a multiple of `lanes`.
  template <class V>
  void add(const std::byte* const* rows, const V* band, int first, int end, cpu::Prefetcher& prefetcher) {
    using Word = std::remove_cvref_t<decltype((*band)[0])>;
    constexpr int requests = Step == 4 && keys == 8 ? 2 : 1;  // A step, so that a block makes enough of them.
    constexpr int sweep_words = 16 * Step / requests;
    for (ptrdiff_t word = first; word < end;) {
      const int words = std::min<int>(sweep_words, end - word);
      cpu::Prefetcher::Sweep sweep = prefetcher.next(words / Step * requests);
      const V* step = band + word / Step * Vectors;
#pragma GCC unroll 1
      for (const ptrdiff_t stop = word + words; word < stop; word += Step, step += Vectors) {
        for (int i = 0; i < requests; ++i) sweep.step();
        for_each([&](int key, int vector, Floats& sum) {
          sum = cpu::multiply_add(cpu::repeat<Word, Step>(rows[key] + word * sizeof(Word)), step[vector], sum);
        });
      }
    }
  }

  template <class Visit>
  void for_each(Visit visit) {
#pragma GCC unroll 8
    for (int key = 0; key < keys; ++key) {
#pragma GCC unroll 3
      for (int vector = 0; vector < Vectors; ++vector) visit(key, vector, sums[key][vector]);
    }
  }

  /// With a lane for each row, and zeros past the band's vectors.
  [[nodiscard]] Floats panel(int key, int index) const {
    Floats parts[Step];
#pragma GCC unroll 4
    for (int i = 0; i < Step; ++i) parts[i] = index * Step + i < Vectors ? sums[key][index * Step + i] : Floats{};
    return cpu::fold_neighbours<Step>(parts, std::plus());
  }
};

/// Calls `visit.operator()<BandTile>(first_row)` for each band, with the smallest tile that holds it.
template <class Visit>
void for_each_band(int rows, Visit visit) {
  for (int first = 0; first < rows; first += band_rows) {
    const auto takes = [&]<class Tile>() {
      const bool fits = std::min(rows - first, band_rows) <= Tile::vectors * Tile::vector_rows;
      if (fits) visit.template operator()<Tile>(first);
      return fits;
    };
    [&]<class... Tiles>() { static_cast<void>((... || takes.template operator()<Tiles>())); }.template
    operator()<BandTile<4, 1>, BandTile<4, 2>, BandTile<4, 3>, BandTile<2, 2>, BandTile<2, 3>, BandTile<1, 2>>();
  }
}

/// A block of query rows, in the order that their tiles read.
template <class Word>
class Queries {
  using Vector = cpu::Vector<Word>;

 public:
  Queries(Arena& arena, const Problem& problem, int most_rows)
      : p_(problem),
        latent_words_(words_for<Word>(padded_value_width(problem))),
        rope_words_(words_for<Word>(problem.rope_width)),
        band_vectors_(2 * (latent_words_ + round_up(rope_words_, lanes))),
        bands_(arena.take<Vector>(size_t{1} * ceil_div(most_rows, band_rows) * band_vectors_)) {}

  /// `offset(view, row)` counts elements.
  template <class Offset>
  void load(int rows, Offset offset) {
    rows_ = rows;
    for_each_band(rows, [&]<class Tile>(int first_row) {
      for (int vector = 0; vector < Tile::vectors; ++vector) {
        const int first = first_row + vector * Tile::vector_rows;
        const auto load_part = [&](const View<4>& view, int width, int first_word, int words) {
          int64_t offsets[Tile::vector_rows];
          const int count = std::clamp(rows - first, 0, Tile::vector_rows);
          for (int i = 0; i < count; ++i) offsets[i] = offset(view, first + i);
          Vector* target = band(first_row) + first_word / Tile::step_words * Tile::vectors + vector;
          load_vector<Tile::vector_rows>(target, Tile::vectors, words, view, std::span(offsets, count), width);
        };
        load_part(p_.q_latent, p_.value_width, 0, latent_words_);
        load_part(p_.q_rope, p_.rope_width, latent_words_, rope_words_);
      }
    });
  }

  /// Writes [key, row].
  void score(Matrix<float> scores, Keys<Word>& keys, int count) {
    for_each_band(rows_, [&]<class Tile>(int first_row) {
      score_band<Tile>(scores.from_panel(first_row / lanes), band(first_row), keys, count);
    });
  }

 private:
  [[nodiscard]] Vector* band(int first_row) const { return bands_ + ptrdiff_t{first_row / band_rows} * band_vectors_; }

  // Writes one vector of each step, with zeros past the last row and column.
  template <int Rows>
  [[gnu::noinline]] void load_vector(Vector* target, int stride, int words, const View<4>& view,
                                     std::span<const int64_t> offsets, int width) const {
    constexpr int each = lanes * cpu::values_in<Word>;
    const auto load_as = [&]<class T>() {
      for (int column = 0; column < words * cpu::values_in<Word>; column += each) {
        Vector square[Rows] = {};
        for (size_t i = 0; i < offsets.size() && column < width; ++i) {
          const auto* codes = reinterpret_cast<const std::byte*>(view.at<T>() + offsets[i] + column);
          cpu::decode<Word, T>(&square[i], codes, std::min(each, width - column));
        }
        cpu::transpose_pieces(square);
        for (const Vector& step : square) *std::exchange(target, target + stride) = step;
      }
    };
    p_.fp8_queries() ? load_as.template operator()<e4m3>() : with_half_type(view.dtype, load_as);
  }

  template <class Tile>
  [[gnu::noinline, gnu::flatten]] void score_band(Matrix<float> scores, const Vector* band, Keys<Word>& keys,
                                                  int count) {
    const int groups = keys.groups();
    const int words = keys.group_words();
    const float scale = p_.score_scale();
    const Vector* rope = band + latent_words_ / Tile::step_words * Tile::vectors;
    for (int first = 0; first < count; first += Tile::keys) {
      Tile tile;
      // The last group goes on with the RoPE columns, which have no scale.
      for (int group = 0; group < groups; ++group) {
        tile.add(keys.latent().rows + first, band, group * words, (group + 1) * words, *keys.prefetcher());
        tile.for_each([&, scales = keys.scales(group) + first](int key, int vector, Floats& sum) {
          Floats& total = totals_[key * Tile::vectors + vector];
          sum = group == 0 ? scales[key] * sum : scales[key] * sum + total;
          if (group + 1 < groups) total = std::exchange(sum, Floats{});
        });
      }
      tile.add(keys.rope() + first, rope, 0, rope_words_, *keys.prefetcher());
#pragma GCC unroll 8
      for (int key = 0; key < Tile::keys; ++key) {
#pragma GCC unroll 2
        for (int panel = 0; panel * Tile::step_words < Tile::vectors; ++panel) {
          scores(first + key, panel) = scale * tile.panel(key, panel);
        }
      }
    }
  }

  Floats totals_[16] = {};  ///< Of a tile's groups so far.
  const Problem& p_;
  int latent_words_;
  int rope_words_;
  int band_vectors_;
  int rows_ = 0;
  Vector* bands_;  ///< [band, step, vector]
};

}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL
