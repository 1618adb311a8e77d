// The backward pass's small kernels, each of which streams through memory once. Their tensors suit TMA, so a thread
// moves eight channels at a time.
#pragma once

#include "ssd/sm90_backward/frames.h"

namespace tegula::ssd::sm90::backward {

/// Numbers the runs of eight neighbours in a tensor of [row, token, head or group, channel], in the order of its axes.
TEGULA_DEVICE Place place_of(int64_t index, int length, int heads, int channels) {
  const int token_places = heads * (channels / 8);
  const int64_t token = index / token_places;
  const auto place = static_cast<int>(index - token * token_places);
  return {static_cast<int>(token / length), static_cast<int>(token % length), place / (channels / 8),
          place % (channels / 8) * 8};
}

/// A kernel with a thread for each of `places()`.
template <class Body>
struct Stream {
  static constexpr int threads = 256;
  static constexpr int blocks_per_multiprocessor = 4;

  Body body;

  TEGULA_DEVICE void operator()() const {
    const int64_t index = int64_t{block_index()} * threads + thread_index();
    wait_for_previous_grid();
    allow_next_grid();
    if (index < body.places()) body.take(index);
  }
};

template <class Body>
void launch_stream(const Body& body, void* stream) {
  launch(Stream<Body>{body},
         {.blocks = ceil_div(body.places(), Stream<Body>::threads), .stream = stream, .overlap_previous = true});
}

/// Two bodies that do not depend on each other, in one launch.
template <class First, class Second>
struct Both {
  First first;
  Second second;

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t places() const { return first.places() + second.places(); }

  TEGULA_DEVICE void take(int64_t index) const {
    index < first.places() ? first.take(index) : second.take(index - first.places());
  }
};

/// Writes dz, and replaces the output before the gate with its gradient.
template <Half T>
struct Gate {
  using Eight = Vector<T, 8>;

  BackwardProblem problem;
  View<4> y;

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t places() const {
    return int64_t{problem.batch} * problem.length * problem.heads * (problem.head_dim / 8);
  }

  TEGULA_DEVICE void take(int64_t index) const {
    const Place place = place_of(index, problem.length, problem.heads, problem.head_dim);
    const Eight zs = load_global(place.in<Eight>(problem.z));
    const Eight douts = load_global(place.in<Eight>(problem.out));
    const Eight ys = load_global(place.in<Eight>(y));
    Eight dy;
    Eight dz;
    TEGULA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float z = to_float(zs[i]);
      const float open = sigmoid(z);
      dy[i] = from_float<T>(to_float(douts[i]) * z * open);
      dz[i] = from_float<T>(to_float(douts[i]) * to_float(ys[i]) * open * (1 + z * (1 - open)));
    }
    store_global(place.in<Eight>(y), dy);
    store_global(place.in<Eight>(problem.dz), dz);
  }
};

/// For a D with a value for each channel: adds D * dy to dx, and sums x * dy over each frame.
template <Half T>
struct ChannelSkips {
  using Eight = Vector<T, 8>;

  BackwardProblem problem;
  int row_frames;
  float* sums;  ///< [frame][channel][head]

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t places() const {
    return int64_t{problem.batch} * row_frames * problem.heads * (problem.head_dim / 8);
  }

  TEGULA_DEVICE void take(int64_t index) const {
    Place place = place_of(index, row_frames, problem.heads, problem.head_dim);
    const int64_t frame = int64_t{place.row} * row_frames + place.token;
    const int first = place.token * frame_tokens;
    const int tokens = smaller(problem.length - first, int{frame_tokens});
    float totals[8] = {};
    float skips[8];
    TEGULA_UNROLL
    for (int i = 0; i < 8; ++i) skips[i] = problem.D.load(place.head, place.channel + i);
    for (place.token = first; place.token < first + tokens; ++place.token) {
      const Eight x = load_global(place.in<Eight>(problem.x));
      const Eight dy = load_global(place.in<Eight>(problem.out));
      Eight dx = load_global(place.in<Eight>(problem.dx));
      TEGULA_UNROLL
      for (int i = 0; i < 8; ++i) {
        totals[i] += to_float(x[i]) * to_float(dy[i]);
        dx[i] = from_float<T>(to_float(dx[i]) + skips[i] * to_float(dy[i]));
      }
      store_global(place.in<Eight>(problem.dx), dx);
    }
    TEGULA_UNROLL
    for (int i = 0; i < 8; ++i) {
      store_global(sums + (frame * problem.head_dim + place.channel + i) * problem.heads + place.head, totals[i]);
    }
  }
};

/// Adds up the frames' `HeadSums` in a fixed order, with a warp for each head.
struct AddFrames {
  BackwardProblem problem;
  int frames;
  const HeadSums* sums;

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t places() const {
    return frames > 0 ? int64_t{problem.heads} * warp_size : 0;
  }

  TEGULA_DEVICE void take(int64_t index) const {
    const int64_t head = index / warp_size;
    HeadSums own;
    for (int64_t frame = lane_index(); frame < frames; frame += warp_size) {
      own += load_global(sums + frame * problem.heads + head);
    }
    const HeadSums total{reduce_lanes(own.a, Sum{}), reduce_lanes(own.bias, Sum{}), reduce_lanes(own.skip, Sum{})};
    if (lane_index() > 0) return;
    problem.dA.store(total.a, head);
    if (problem.ddt_bias) problem.ddt_bias.store(total.bias, head);
    if (problem.dD && !problem.D_by_channel) problem.dD.store(total.skip, head);
  }
};

}  // namespace tegula::ssd::sm90::backward
