// Copies that are contiguous along different axes of the two tensors, with all rows aligned to 16 bytes. A block takes
// a tile of a few panels through shared memory, and converts on the way out. Rows and columns here are the source's.
#include "tegula/tile/copy.h"
#include "tegula/tile/transpose.h"

#include "layout/gpu.h"
#include "layout/offsets.h"

namespace tegula::layout {
namespace {

// A panel is this many bytes wide in each tensor.
constexpr int panel_bytes = 128;

struct Tiling {
  int rows;  ///< The size of each matrix.
  int columns;
  int64_t from_row;   ///< The stride of a row in the source, in elements,
  int64_t to_column;  ///< and of a column in the target, in bytes.
  int panels_down;
  int panels_across;
  Offsets<4> tiles;  ///< Of a tile's corner: the source, the target, the row and the column.
};

template <int From, int To>
struct CopyTransposed {
  static constexpr int threads = 256;
  static constexpr int blocks_per_multiprocessor = 4;
  static constexpr int run = 16 / To;
  using Element = tile::Unsigned<From>;
  using Panel = tile::TransposeTile<Element, panel_bytes / To, panel_bytes / From, run>;

  const std::byte* source;
  std::byte* target;
  Conversion<From, To> convert;
  Tiling tiling;

  /// Calls `visit(panel, row, column)` with the corner of each panel that has any part within the limits.
  template <class Visit>
  TEGULA_DEVICE void for_each_panel(int rows, int columns, Visit visit) const {
    tile::Shared base = tile::shared_memory();
    TEGULA_NO_UNROLL
    for (int column = 0; column < columns; column += Panel::columns) {
      TEGULA_NO_UNROLL
      for (int row = 0; row < rows; row += Panel::rows) {
        visit(Panel{base}, row, column);
        base = base + Panel::bytes;
      }
    }
  }

  TEGULA_DEVICE void operator()() const {
    const int thread = tile::thread_index();
    const auto corner = tiling.tiles(tile::block_index());
    const int rows = std::min(tiling.rows - static_cast<int>(corner[2]), tiling.panels_down * Panel::rows);
    const int columns = std::min(tiling.columns - static_cast<int>(corner[3]), tiling.panels_across * Panel::columns);
    const tile::Window<const Element> window{reinterpret_cast<const Element*>(source + corner[0]), tiling.from_row,
                                             rows, columns};

    follow_previous_grid();
    for_each_panel(rows, columns, [&](Panel panel, int row, int column) {
      tile::load_async<threads>(panel, window.moved(row, column), thread);
    });
    tile::commit_copies();
    tile::wait_copies();
    tile::sync_block();

    for_each_panel(rows, columns, [&](Panel panel, int top, int left) {
      panel.template for_each_run<threads>(thread, [&](int row, int column, Packet<run * From> packet) {
        if (top + row >= rows || left + column >= columns) return;
        std::byte* place = target + corner[1] + (left + column) * tiling.to_column + (top + row) * To;
        tile::store_packet<To>(place, convert(packet), std::min((rows - top - row) * To, 16));
      });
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

  // Panels that are mostly empty would keep too few bytes in flight.
  const int64_t height = copy.axis[0].size * copy.to_size;
  const int64_t breadth = copy.axis[across].size * copy.from_size;
  return offsets % 16 == 0 && std::min(height, breadth) >= panel_bytes * 3 / 4 &&
         std::max(height, breadth) <= Divider::most && copy.elements() / 256 <= Divider::most;
}

Tiling plan(const Copy& copy, const DeviceInfo& device) {
  const int across = find_columns(copy);
  const Copy::Axis rows = copy.axis[0];
  const Copy::Axis columns = copy.axis[across];
  const int panel_rows = panel_bytes / copy.to_size;
  const int panel_columns = panel_bytes / copy.from_size;

  // Memory is fastest if consecutive blocks run along the tensor with the wider type. The other one gets longer runs,
  // as long as every multiprocessor still has several tiles.
  const bool along_target = copy.to_size >= copy.from_size;
  const bool large = copy.elements() / (int64_t{panel_rows} * panel_columns) >= int64_t{16} * device.multiprocessors;
  Tiling tiling{.rows = static_cast<int>(rows.size),
                .columns = static_cast<int>(columns.size),
                .from_row = rows.from / copy.from_size,
                .to_column = columns.to,
                .panels_down = 1,
                .panels_across = large && along_target && columns.size > panel_columns ? 2 : 1};

  const int64_t down = int64_t{tiling.panels_down} * panel_rows;
  const int64_t right = int64_t{tiling.panels_across} * panel_columns;
  const auto append_rows = [&] {
    tiling.tiles.append(ceil_div(rows.size, down), {down * rows.from, down * rows.to, down, 0});
  };
  if (along_target) append_rows();
  tiling.tiles.append(ceil_div(columns.size, right), {right * columns.from, right * columns.to, 0, right});
  if (!along_target) append_rows();
  for (int axis = 1; axis < copy.rank; ++axis) {
    if (axis != across) tiling.tiles.append(copy.axis[axis].size, {copy.axis[axis].from, copy.axis[axis].to, 0, 0});
  }
  return tiling;
}

void run(const Copy& copy, const Resources& resources) {
  const Tiling tiling = plan(copy, resources.device);
  with_sizes(copy, [&]<int From, int To>() {
    using Body = CopyTransposed<From, To>;
    launch(Body{copy.source.origin, copy.target, {copy.from, copy.to}, tiling}, tiling.tiles.count,
           tiling.panels_down * tiling.panels_across * Body::Panel::bytes, resources);
  });
}

}  // namespace

const Kernel<Copy> copy_transposed{.name = "transposed", .device = DeviceKind::gpu, .supports = supports, .run = run};

}  // namespace tegula::layout
