// Quantization on a GPU, of rows that consist of whole, aligned pieces. Without edges to mind, these kernels take half
// the instructions of the general one, which leaves memory as their limit.
#include "tegula/tile/team.h"

#include "layout/encoder.h"

namespace tegula::layout {
namespace {

/// A thread for each piece. Scales are given, or belong to groups of up to a warp's pieces.
template <int Size>
struct QuantizeGroups {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 6;

  const std::byte* source;
  Format format;
  Encoder encoder;
  Groups groups;

  TEGULA_DEVICE void operator()() const {
    const Groups::Piece piece = groups.piece(tile::block_index() * threads + tile::thread_index());
    follow_previous_grid();
    const Values values =
        decode<8 * Size, thread_share>(format, tile::load_aligned<thread_share * Size>(source + piece.values));
    int32_t largest = 0;
    if (encoder.pass == Pass::single)
      largest = tile::reduce_neighbours(largest_of(values, 0), groups.pieces(), tile::Max{});
    if (!piece.exists) return;
    encoder.store_aligned(piece.codes, values, Unscale(encoder.settle(piece.scale, largest, piece.is_first)));
  }
};

/// Longer groups, such as rows. A team holds one in shared memory, after the scratch.
template <int Size>
struct QuantizeStaged {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 6;
  static constexpr int piece_bytes = thread_share * Size;

  const std::byte* source;
  Format format;
  Encoder encoder;
  int pieces;  ///< In a group.
  int team_shift;
  Offsets<3> groups;

  [[nodiscard]] TEGULA_DEVICE Values load(tile::Shared stage, int piece) const {
    Packet<16> parts[Size];
    TEGULA_UNROLL
    for (int i = 0; i < Size; ++i) parts[i] = tile::load_shared<Packet<16>>(stage + piece * piece_bytes + 16 * i);
    return decode<8 * Size, thread_share>(format,
                                          tile::join_elements<4, 4 * Size>([&](int i) { return parts[i / 4][i % 4]; }));
  }

  TEGULA_DEVICE void operator()() const {
    const int team = 1 << team_shift;
    const int member = tile::thread_index() & (team - 1);
    const int slot = tile::thread_index() >> team_shift;
    const int group = tile::block_index() * (threads >> team_shift) + slot;
    const int own_pieces = group < groups.count ? pieces : 0;
    const auto offsets = groups(group);
    const tile::Shared stage = tile::shared_memory() + scratch_bytes + slot * pieces * piece_bytes;

    follow_previous_grid();
    TEGULA_NO_UNROLL
    for (int byte = 16 * member; byte < own_pieces * piece_bytes; byte += 16 * team) {
      tile::copy_async<16>(stage + byte, source + offsets[0] + byte);
    }
    tile::commit_copies();
    tile::wait_copies();
    tile::sync_block();

    int32_t largest = 0;
    TEGULA_NO_UNROLL
    for (int piece = member; piece < own_pieces; piece += team) largest = largest_of(load(stage, piece), largest);
    largest = tile::reduce_team(largest, team, {tile::shared_memory()}, tile::Max{});
    if (own_pieces == 0) return;
    const Unscale unscale(encoder.scales.choose(offsets[2], largest, member == 0));
    TEGULA_NO_UNROLL
    for (int piece = member; piece < own_pieces; piece += team) {
      encoder.store_aligned(offsets[1] + code_offset(encoder.format, piece * thread_share), load(stage, piece),
                            unscale);
    }
  }
};

bool has_row_groups(const Scaled& problem) { return problem.rows.block == 1 && !problem.matrices_share_scale(); }

bool groups_supports(const Quantize& problem, const DeviceInfo& /*device*/) {
  const auto length = static_cast<uint64_t>(problem.columns.block);
  const bool fits_warp =
      has_row_groups(problem) && std::has_single_bit(length) && length <= uint64_t{thread_share} * tile::warp_size;
  return Groups::suit(problem) && (problem.given_scales || fits_warp);
}

void run_groups(const Quantize& problem, const Resources& resources) {
  launch_groups(problem, problem.given_scales ? Pass::apply : Pass::single, resources);
}

// Two blocks must fit a multiprocessor, so that one loads while the other works.
bool staged_supports(const Quantize& problem, const DeviceInfo& device) {
  return !problem.given_scales && has_row_groups(problem) && has_aligned_pieces(problem) &&
         problem.columns.block * problem.value_size() <= device.shared_bytes * 3 / 7 &&
         problem.scale_count() <= Divider::most - block_threads;
}

void run_staged(const Quantize& problem, const Resources& resources) {
  // Each thread takes up to 128 bytes, to spread the work of a scale, unless that would leave multiprocessors idle.
  const auto pieces = static_cast<int>(problem.columns.block / thread_share);
  const int group_bytes = pieces * thread_share * problem.value_size();
  const bool large =
      problem.scale_count() * group_bytes >= int64_t{resources.device.multiprocessors} * 4 * 128 * block_threads;
  const int team = std::clamp(large ? ceil_div(group_bytes, 128) : pieces, 2, block_threads);
  const auto team_shift = static_cast<int>(std::bit_width(static_cast<unsigned>(team - 1)));
  const int teams = block_threads >> team_shift;
  with_value_size(problem, [&]<int Size>() {
    launch(QuantizeStaged<Size>{problem.values.origin,
                                problem.value_format,
                                {problem, Pass::single},
                                pieces,
                                team_shift,
                                stretches_of(problem, problem.columns.block)},
           ceil_div(problem.scale_count(), teams), scratch_bytes + teams * group_bytes, resources);
  });
}

}  // namespace

void launch_groups(const Scaled& problem, Pass pass, const Resources& resources) {
  const Groups groups(problem, thread_share);
  with_value_size(problem, [&]<int Size>() {
    launch(QuantizeGroups<Size>{problem.values.origin, problem.value_format, {problem, pass}, groups},
           ceil_div(groups.count(), block_threads), 0, resources);
  });
}

const Kernel<Quantize> quantize_groups{
    .name = "groups", .device = DeviceKind::gpu, .supports = groups_supports, .run = run_groups};

const Kernel<Quantize> quantize_staged{
    .name = "staged", .device = DeviceKind::gpu, .supports = staged_supports, .run = run_staged};

}  // namespace tegula::layout
