// Copies whose rows are contiguous and aligned in both tensors: straight through registers, 16 bytes at a time on the
// side with the wider type.
#include "layout/gpu.h"
#include "layout/offsets.h"

namespace tegula::layout {
namespace {

template <int From, int To>
struct CopyRows {
  static constexpr int threads = 256;
  static constexpr int blocks_per_multiprocessor = 6;
  static constexpr int piece = 16 / std::max(From, To);
  static constexpr int depth = 2;  ///< Pieces that a thread has in flight.

  const std::byte* source;
  std::byte* target;
  Conversion<From, To> convert;
  Offsets<2> pieces;

  TEGULA_DEVICE void operator()() const {
    const int first = tile::block_index() * (depth * threads) + tile::thread_index();
    const int last = static_cast<int>(pieces.count) - 1;
    Offsets<2>::Each offsets[depth];
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) offsets[i] = pieces(std::min(first + i * threads, last));

    follow_previous_grid();
    Packet<piece * From> packets[depth];
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) packets[i] = tile::load_aligned<piece * From>(source + offsets[i][0]);
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) {
      const auto converted = convert(packets[i]);
      if (first + i * threads > last) break;
      tile::store_global(reinterpret_cast<Packet<piece * To>*>(target + offsets[i][1]), converted);
    }
  }
};

bool supports(const Copy& copy, const DeviceInfo& /*device*/) {
  const Copy::Axis row = copy.axis[0];
  const int64_t piece = 16 / std::max(copy.from_size, copy.to_size);
  if (row.from != copy.from_size || row.to != copy.to_size || row.size % piece != 0) return false;

  // Shorter rows would waste part of each line that they are read from.
  if (copy.rank > 1 && row.size * copy.from_size < 128) return false;
  int64_t from = address_of(copy.source.origin);
  int64_t to = address_of(copy.target);
  for (const Copy::Axis& axis : copy.axes().subspan(1)) {
    from |= axis.from;
    to |= axis.to;
  }
  return from % (piece * copy.from_size) == 0 && to % (piece * copy.to_size) == 0 &&
         copy.elements() / piece <= Divider::most / 2;
}

void run(const Copy& copy, const Resources& resources) {
  with_sizes(copy, [&]<int From, int To>() {
    using Body = CopyRows<From, To>;
    Body kernel{copy.source.origin, copy.target, {copy.from, copy.to}};
    kernel.pieces.append(copy.axis[0].size / Body::piece, {Body::piece * From, Body::piece * To});
    for (const Copy::Axis& axis : copy.axes().subspan(1)) kernel.pieces.append(axis.size, {axis.from, axis.to});
    launch(kernel, ceil_div(kernel.pieces.count, Body::depth * Body::threads), 0, resources);
  });
}

}  // namespace

const Kernel<Copy> copy_rows{.name = "rows", .device = DeviceKind::gpu, .supports = supports, .run = run};

}  // namespace tegula::layout
