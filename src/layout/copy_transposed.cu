// Copies that are contiguous along different axes of the two tensors, with all rows aligned to 16 bytes. A block takes
// one tile through shared memory, and converts on the way out. Rows and columns here are the source's.
#include "tegula/tile/copy.h"
#include "tegula/tile/transpose.h"

#include "layout/gpu.h"
#include "layout/offsets.h"

namespace tegula::layout {
namespace {

// A tile is this many bytes wide in each tensor. Larger tiles are slower, as long as L2 fetches 256 bytes at a time.
constexpr int tile_bytes = 128;

template <int From, int To>
struct CopyTransposed {
  static constexpr int threads = 256;
  static constexpr int blocks_per_multiprocessor = 4;
  static constexpr int run = 16 / To;
  using Element = tile::Unsigned<From>;
  using Stage = tile::TransposeTile<Element, tile_bytes / To, tile_bytes / From, run>;

  const std::byte* source;
  std::byte* target;
  Conversion<From, To> convert;
  Copy::Axis rows;
  Copy::Axis columns;
  Offsets<4> corners;  ///< Of the tiles: in the source, in the target, and their row and column.

  TEGULA_DEVICE void operator()() const {
    const auto corner = corners(tile::block_index());
    const tile::Window<const Element> window{reinterpret_cast<const Element*>(source + corner[0]), rows.from / From,
                                             static_cast<int>(rows.size - corner[2]),
                                             static_cast<int>(columns.size - corner[3])};
    const Stage stage{tile::shared_memory()};

    follow_previous_grid();
    tile::load_async<threads, 16, 256>(stage, window, tile::thread_index());
    tile::commit_copies();
    tile::wait_copies();
    tile::sync_block();

    stage.template for_each_run<threads>(tile::thread_index(), [&](int row, int column, Packet<run * From> packet) {
      if (row >= window.rows || column >= window.columns) return;
      std::byte* place = target + corner[1] + column * columns.to + int64_t{row} * To;
      tile::store_packet<To>(place, convert(packet), std::min(window.rows - row, int{run}) * To);
    });
  }
};

// The axis along which the source is contiguous, or 0.
int find_columns(const Copy& copy) {
  for (int axis = 1; axis < copy.rank; ++axis) {
    if (copy.axis[axis].from == copy.from_size) return axis;
  }
  return 0;
}

bool supports(const Copy& copy, const DeviceInfo& /*device*/) {
  const int across = find_columns(copy);
  if (across == 0 || copy.axis[0].to != copy.to_size) return false;
  int64_t offsets = address_of(copy.source.origin) | address_of(copy.target);
  for (int axis = 0; axis < copy.rank; ++axis) {
    offsets |= (axis == across ? 0 : copy.axis[axis].from) | (axis == 0 ? 0 : copy.axis[axis].to);
  }

  // Tiles that are mostly empty would keep too few bytes in flight.
  const auto fills_tiles = [](int64_t bytes) {
    return bytes <= Divider::most && 4 * bytes >= 3 * round_up(bytes, tile_bytes);
  };
  return offsets % 16 == 0 && fills_tiles(copy.axis[0].size * copy.to_size) &&
         fills_tiles(copy.axis[across].size * copy.from_size);
}

void run(const Copy& copy, const Resources& resources) {
  const int across = find_columns(copy);
  const Copy::Axis rows = copy.axis[0];
  const Copy::Axis columns = copy.axis[across];
  const int64_t down = tile_bytes / copy.to_size;
  const int64_t right = tile_bytes / copy.from_size;

  // Memory is fastest if consecutive blocks run along the tensor with the wider type, or else along the target.
  Offsets<4> corners;
  const auto append_rows = [&] {
    corners.append(ceil_div(rows.size, down), {down * rows.from, down * rows.to, down, 0});
  };
  if (copy.to_size >= copy.from_size) append_rows();
  corners.append(ceil_div(columns.size, right), {right * columns.from, right * columns.to, 0, right});
  if (copy.to_size < copy.from_size) append_rows();
  for (int axis = 1; axis < copy.rank; ++axis) {
    if (axis != across) corners.append(copy.axis[axis].size, {copy.axis[axis].from, copy.axis[axis].to, 0, 0});
  }

  with_sizes(copy, [&]<int From, int To>() {
    using Body = CopyTransposed<From, To>;
    launch(Body{copy.source.origin, copy.target, {copy.from, copy.to}, rows, columns, corners}, corners.count,
           Body::Stage::bytes, resources);
  });
}

}  // namespace

const Kernel<Copy> copy_transposed{.name = "transposed", .device = DeviceKind::gpu, .supports = supports, .run = run};

}  // namespace tegula::layout
