// How a warp of the portable kernel fills its slice: by asynchronous copies, by converting what those brought, or, for
// widths and alignments that allow no copies, element by element.
#pragma once

#include "tegula/tile/gather.h"

#include "mla/gpu_layout.h"

namespace tegula::mla::gpu {

TEGULA_DEVICE KeyAddress address_of(const Problem& problem, CacheFormat format, const Slot& slot, int kv_head) {
  return with_cache_format(format, [&]<class Format>() {
    const cache::Row row = problem.row_at<Format>(slot, kv_head);
    return KeyAddress{row.codes, Format::scaled ? row.scales : row.rope};
  });
}

/// One of the two pointers of 16 keys.
template <class Element>
TEGULA_DEVICE auto rows_at(Shared pointers) {
  return [=](int key) { return load_shared<const Element*>(pointers + key * int{sizeof(KeyAddress)}); };
}

/// Starts copying the keys whose addresses lie at `keys`, with zeros for those that have none.
template <class T>
TEGULA_DEVICE void copy_keys(Slice<T> slice, Shared keys, const Problem& problem, int warp) {
  const Shared rest = keys + offsetof(KeyAddress, rest);
  gather_async<warp_size>(slice.latent(), rows_at<T>(keys), warp * latent_columns, problem.value_width, lane_index());
  gather_async<warp_size>(slice.rope(), rows_at<T>(rest), warp * rope_columns, problem.rope_width, lane_index());
}

TEGULA_DEVICE void copy_keys(RawSlice slice, Shared keys, const Slicing& slicing, int warp) {
  const int codes = warp * slicing.code_bytes;
  const int rope = warp * slicing.rope_bytes;
  const bool scaled = slicing.scale_bytes > 0;
  const Shared rest = keys + offsetof(KeyAddress, rest);
  gather_async<warp_size>(slice.codes(), rows_at<std::byte>(keys), codes,
                          smaller(codes + slicing.code_bytes, slicing.row_code_bytes), lane_index());
  gather_async<warp_size>(slice.rope(), rows_at<std::byte>(scaled ? keys : rest), slicing.rope_offset + rope,
                          slicing.rope_offset + smaller(rope + slicing.rope_bytes, slicing.row_rope_bytes),
                          lane_index());
  if (!scaled) return;
  constexpr int bytes = RawSlice::scale_bytes;
  const int scales = warp * slicing.scale_bytes & -bytes;
  gather_async<warp_size, bytes>(slice.scales(), rows_at<std::byte>(rest), scales, scales + bytes, lane_index());
}

/// Eight codes, from element `first` on, in a 16-bit type. Without a scale, narrow codes are exact.
template <class T, class Code, int Words, class... Scale>
TEGULA_DEVICE Packet<16> widened(const Vector<uint32_t, Words>& codes, int first, Scale... scale) {
  Packet<16> run;
  TEGULA_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    const int bit = (first + 2 * pair) * width_of<Code>;
    const uint32_t two = codes[bit / 32] >> bit % 32;
    if constexpr (std::same_as<T, Code>) {
      run[pair] = two;
    } else if constexpr (Narrow<Code> && sizeof...(Scale) == 0) {
      run[pair] = widen<T, Code>(two);
    } else {
      const FloatPair values = unpack<Code>(two);
      run[pair] = pack<T>((values.first * ... * scale), (values.second * ... * scale));
    }
  }
  return run;
}

/// A lane's part of a raw slice: some neighbouring columns of one key. All is loaded before anything is stored, so that
/// the loads overlap.
template <class Format>
struct RawPart {
  using Code = Format::Code;
  static constexpr int columns = latent_columns * step_keys / warp_size;
  static constexpr int run = 16;
  static constexpr int runs = columns / run;
  static constexpr int run_bytes = run * width_of<Code> / 8;
  using RopeRuns = TileMap<step_keys, rope_columns, warp_size, 1, run / 2, Major::column>;

  int key = lane_index() % step_keys;
  int first = lane_index() / step_keys * columns;
  Packet<run_bytes> codes[runs];
  float scales[runs];
  Packet<Format::scaled ? 16 : 8> rope;

  TEGULA_DEVICE RawPart(RawSlice raw, int warp) {
    TEGULA_UNROLL
    for (int i = 0; i < runs; ++i) {
      codes[i] = load_shared<Packet<run_bytes>>(raw.codes().at(key, (first + i * run) * width_of<Code> / 8));
      if constexpr (Format::scaled) {
        using Scale = Format::Scale;
        constexpr int own = Format::coded_columns / warps;
        const unsigned group =
            Format::group == own ? warp : static_cast<unsigned>(warp * own + first + i * run) / Format::group;
        scales[i] =
            to_float(load_shared<Scale>(raw.scales().at(key, 0) + group * sizeof(Scale) % RawSlice::scale_bytes));
      }
    }
    RopeRuns::for_each(lane_index(), [&](int /*key*/, int column, int /*turn*/) {
      rope = load_shared<decltype(rope)>(raw.rope().at(key, column * (Format::scaled ? 2 : 1)));
    });
  }

  template <class T>
  TEGULA_DEVICE void store(Slice<T> slice) const {
    TEGULA_UNROLL
    for (int column = 0; column < columns; column += Slice<T>::run) {
      const Shared target = slice.latent().at(key, first + column);
      if constexpr (Format::scaled) {
        const auto values = widened<T, Code>(codes[column / run], column % run, scales[column / run]);
        if (first + column < Format::coded_columns / warps) store_shared(target, values);
      } else {
        store_shared(target, widened<T, Code>(codes[column / run], column % run));
      }
    }
    RopeRuns::for_each(lane_index(), [&](int /*key*/, int column, int /*turn*/) {
      if constexpr (Format::scaled) {
        // Where they are a part of the value, the slice's own RoPE columns keep the queries' zeros.
        store_shared(slice.at(key, Format::coded_columns / warps + column), widened<T, bf16>(rope, 0));
      } else {
        store_shared(slice.rope().at(key, column), widened<T, Code>(rope, 0));
      }
    });
  }
};

template <class T>
TEGULA_DEVICE void convert_keys(Slice<T> slice, RawSlice raw, CacheFormat format, int warp) {
  with_cache_format(format, [&]<class Format>() {
    if constexpr (!Half<typename Format::Code>) RawPart<Format>(raw, warp).store(slice);
  });
}

/// A query row has the layout of a key in a uniform format. Rows past the piece's last convert to false.
TEGULA_DEVICE cache::Row query_row(const Split& split, const Piece& piece, int row) {
  if (row >= piece.rows) return {};
  const Problem& problem = split.problem;
  const Place place = split.place(piece, row);
  const auto start = [&](const View<4>& view) {
    const int64_t offset = view.offset(place.request, place.query, place.head);
    return static_cast<std::byte*>(view.data) + offset * (problem.fp8_queries() ? sizeof(e4m3) : sizeof(bf16));
  };
  return {start(problem.q_latent), start(problem.q_rope)};
}

/// A lane's runs of a strip of queries, on their way to a slice.
template <class T>
struct QueryRuns {
  using Runs = Slice<T>::Runs;

  Packet<16> runs[Runs::turns];

  /// `row` is the lane's own.
  TEGULA_DEVICE void load(const cache::Row& row, const Problem& problem, const Slicing& slicing, int warp) {
    Runs::for_each(lane_index(), [&](int /*row*/, int column, int turn) {
      const bool latent = column < latent_columns;
      const int own = latent ? slicing.value_column(warp, column) : warp * rope_columns + column - latent_columns;
      const std::byte* start = latent ? row.codes : row.rope;
      runs[turn] = {};
      if (!row || own >= (latent ? problem.value_width : problem.rope_width)) return;
      if (std::same_as<T, f16> && problem.fp8_queries()) {
        const Packet<8> codes = load_aligned<8>(start + own);
        runs[turn] = {codes[0], codes[1]};
      } else {
        runs[turn] = load_aligned<16>(start + own * sizeof(T));
      }
    });
  }

  /// `in_halves` gives the latent columns the order that `load_halves` gives the keys'.
  TEGULA_DEVICE void store(Slice<T> slice, const Problem& problem, bool in_halves) const {
    Runs::for_each(lane_index(), [&](int row, int column, int turn) {
      const bool codes = std::same_as<T, f16> && problem.fp8_queries();
      const Packet<16> run = codes ? widened<T, e4m3>(runs[turn], 0) : runs[turn];
      if (!in_halves || column >= latent_columns) return store_shared(slice.at(row, column), run);
      store_shared(slice.half_run(row, column, 0), Packet<8>{run[0], run[2]});
      store_shared(slice.half_run(row, column, 1), Packet<8>{run[1], run[3]});
    });
  }
};

/// Fills a slice element by element. `row` is the lane's own, and `slice_number` counts on through the windows.
template <class Format, class T>
TEGULA_DEVICE void fill_elements(Slice<T> slice, const cache::Row& row, const Problem& problem, int slice_number) {
  constexpr int run = Slice<T>::run;
  TEGULA_NO_UNROLL
  for (int column = lane_index() / step_keys * run; column < slice_columns; column += warp_size / step_keys * run) {
    const bool latent = column < latent_columns;
    const int first = latent ? slice_number * latent_columns + column
                             : problem.value_width + slice_number * rope_columns + column - latent_columns;
    const int end = row ? problem.value_width + (latent ? 0 : problem.rope_width) : 0;
    const auto value = [&](int i) {
      return first + i < end ? cache::column_of<Format>(row, first + i, problem.value_width) : 0.0F;
    };
    Packet<16> values;
    TEGULA_UNROLL
    for (int i = 0; i < run; i += 2) values[i / 2] = pack<T>(value(i), value(i + 1));
    store_shared(slice.at(lane_index() % step_keys, column), values);
  }
}

template <class T>
TEGULA_DEVICE void fill_queries(Slice<T> slice, const cache::Row& row, const Problem& problem, int slice_number) {
  if (std::same_as<T, f16> && problem.fp8_queries()) {
    fill_elements<cache::E4m3>(slice, row, problem, slice_number);
  } else {
    fill_elements<cache::Uniform<T>>(slice, row, problem, slice_number);
  }
}

template <class T>
TEGULA_DEVICE void fill_keys(Slice<T> slice, const KeyAddress& key, const Problem& problem, int slice_number) {
  with_cache_format<T>(problem.format, [&]<class Format>() {
    cache::Row row{key.codes, key.rest, key.rest};
    if constexpr (Format::scaled) row.rope = row ? row.codes + Format::rope_offset : nullptr;
    fill_elements<Format>(slice, row, problem, slice_number);
  });
}

}  // namespace tegula::mla::gpu
