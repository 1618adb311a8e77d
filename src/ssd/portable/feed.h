// What a feeder of the portable scan does during a run. It copies the strand's x, z and output, and shares with the
// other feeders the copies of B and C, the weights and the masks. A chunk's barrier publishes its masks and z, the next
// chunk's x, B, C and weights, and the output of the chunk before.
#pragma once

#include "tegula/tile/whole_pieces.h"

#include "ssd/portable/masks.h"

namespace tegula::ssd::portable {

template <class T, int Size, int Channels, bool WithOutput>
class Feed {
  using Tiles = Layout<T, Size, Channels>;

 public:
  /// For the run of tokens [begin, end).
  TEGULA_DEVICE Feed(const Problem& problem, Tiles layout, const Place& place, int begin, int end)
      : p_(problem),
        layout_(layout),
        place_(place),
        begin_(begin),
        end_(end),
        job_(place.strand),
        group_(layout.b_tile(), problem.state, place.strand * tile::warp_size + tile::lane_index()),
        own_(Tiles::own_tile(place.strand), place.channels, tile::lane_index()),
        b_(of_group(p_.B)),
        c_(of_group(p_.C)),
        x_(of_own(p_.x)),
        z_(of_own(p_.z)),
        out_(of_own(p_.out)) {}

  TEGULA_DEVICE void run() {
    start();
    const MaskWriter<T, Size, Channels> masks(layout_, {place_.strand});
    Moment now{};
    TEGULA_NO_UNROLL
    for (; left(now) > 0; now = now.next()) {
      // With output, the feeder that has no mask to write does all the jobs. Otherwise each does one in four chunks.
      if (WithOutput && place_.strand < MaskSquare::count) {
        masks.write(now);
      } else if (WithOutput ? now.done >= 2 * chunk : now.chunks() % strands == 2) {
        weigh();
      }
      meet();
      fetch_group(now, left(now) - layout_.stages * chunk);
      fetch_x(now, left(now) - layout_.own_stages() * chunk);
      if constexpr (WithOutput) {
        if (now.done > 0) store_output(now.previous());
        fetch_z(now.previous(), left(now.previous()) - layout_.own_stages() * chunk);
      }
      tile::commit_copies();
      if (layout_.stages == 1) meet();
    }
    tile::wait_copies();
    sync_strands();
    if constexpr (WithOutput) store_output(now.previous());
  }

 private:
  [[nodiscard]] TEGULA_DEVICE int left(Moment now) const { return end_ - begin_ - static_cast<int>(now.done); }

  TEGULA_DEVICE void meet() const {
    if (layout_.stages < most_stages) tile::wait_copies();
    tile::wait_copies<most_stages - 2>();
    sync_strands();
  }

  TEGULA_DEVICE void start() {
    const int lane = tile::lane_index();
    uint32_t a[Tiles::heads];
    uint32_t bias[Tiles::heads];
    TEGULA_UNROLL
    for (int head = 0; head < Tiles::heads; ++head) {
      dt_starts_[head] = p_.dt.offset(place_.row, 0, block_head(head));
      a[head] = p_.A.load_bits(block_head(head));
      bias[head] = p_.dt_bias ? p_.dt_bias.load_bits(block_head(head)) : 0;
    }
    load_dt();
    const bool has_skip = WithOutput && p_.D && lane < smaller(place_.channels, Channels);
    const uint32_t skip = has_skip ? p_.D.load_bits(place_.head, place_.first_channel + lane) : 0;

    TEGULA_NO_UNROLL
    for (Moment now{}; now.chunks() < layout_.own_stages(); now = now.next()) {
      if (now.chunks() < layout_.stages) fetch_group(now, left(now));
      fetch_x(now, left(now));
      if (WithOutput && now.done > 0) fetch_z(now.previous(), left(now.previous()));
      tile::commit_copies();
    }
    TEGULA_UNROLL
    for (int head = 0; head < Tiles::heads; ++head) {
      a_[head] = p_.A.widen(a[head]);
      bias_[head] = p_.dt_bias.widen(bias[head]);
    }
    weigh();
    if (WithOutput && lane < Channels) Tiles::skips(place_.strand).store(lane, p_.D.widen(skip));
    meet();
  }

  // These fill the tiles of a chunk with the tensors' next tokens, from which on the run has so many `rows`.
  TEGULA_DEVICE void fetch_group(Moment tiles, int rows) {
    const int offset = layout_.group_offset(tiles);
    group_.load_async(offset, b_, p_.B.strides[1], rows);
    if constexpr (WithOutput) group_.load_async(offset + Tiles::GroupTile::bytes, c_, p_.C.strides[1], rows);
  }
  TEGULA_DEVICE void fetch_x(Moment tiles, int rows) {
    own_.load_async(layout_.x_offset(tiles), x_, p_.x.strides[1], rows);
  }
  TEGULA_DEVICE void fetch_z(Moment tiles, int rows) {
    if (p_.z) own_.load_async(layout_.out_offset(tiles), z_, p_.z.strides[1], rows);
  }

  TEGULA_DEVICE void store_output(Moment of) { own_.store(layout_.out_offset(of), out_, p_.out.strides[1], left(of)); }

  // Weights are written in jobs of two chunks of one head: job j is for head j % 2, and starts at chunk j - j % 2.
  [[nodiscard]] TEGULA_DEVICE int job_start() const { return (job_ >> 1) * StepReader::tokens; }

  template <class Value>
  [[nodiscard]] TEGULA_DEVICE Value of_job(const Value (&values)[Tiles::heads]) const {
    const Value first = values[0];
    const Value last = values[Tiles::heads - 1];
    return (job_ & 1) != 0 ? last : first;
  }

  TEGULA_DEVICE void load_dt() { steps_.load(p_.dt, of_job(dt_starts_), begin_ + job_start(), end_); }

  /// Does a job, and loads dt for the warp's next.
  TEGULA_DEVICE void weigh() {
    if ((job_ & 1) < Tiles::heads) {
      const auto own =
          steps_.read<float, span<T, WithOutput>>(p_, of_job(a_), of_job(bias_), end_ - begin_ - job_start());
      Tiles::weights(job_ & 1).from(job_start()).template write<T>(own);
    }
    job_ += WithOutput ? 1 : strands;
    load_dt();
  }

  [[nodiscard]] TEGULA_DEVICE int block_head(int index) const {
    return smaller(place_.first_head + index, p_.heads - 1);
  }

  [[nodiscard]] TEGULA_DEVICE T* of_group(const View<4>& view) const {
    return group_.position(view.at<T>(place_.row, begin_, place_.group), view.strides[1]);
  }
  [[nodiscard]] TEGULA_DEVICE T* of_own(const View<4>& view) const {
    return own_.position(view.at<T>(place_.row, begin_, place_.head, place_.first_channel), view.strides[1]);
  }

  const Problem& p_;
  Tiles layout_;
  Place place_;
  int begin_;
  int end_;
  int job_;
  StepReader steps_;
  int64_t dt_starts_[Tiles::heads];
  float a_[Tiles::heads];
  float bias_[Tiles::heads];
  tile::WholePieces<strands * tile::warp_size, typename Tiles::GroupTile> group_;
  tile::WholePieces<tile::warp_size, typename Tiles::OwnTile> own_;
  T* b_;  ///< This thread's position in each tensor.
  T* c_;
  T* x_;
  T* z_;
  T* out_;
};

}  // namespace tegula::ssd::portable
