// The checks of permute, transpose and convert, and their table of kernels.
#include "tegula/layout.h"

#include "cpu/level.h"
#include "layout/checks.h"

namespace tegula {
namespace {

using layout::check_aligned;
using layout::check_shape;
using layout::Copy;
using layout::Format;
using layout::format_of;
using layout::memory_of;
using layout::stride_bytes;
using layout::with_axes_exchanged;

const Operation<Copy> copy_kernels("permute",
                                   {
#if TEGULA_WITH_GPU
                                       &layout::copy_rows,
                                       &layout::copy_transposed,
                                       &layout::copy_boxes,
#endif
                                   },
                                   cpu::kernels<Copy>());

/// Sorts the axes by their strides in the target, makes those positive, and joins axes where it can.
void simplify(Copy& copy) {
  const auto axes = std::span(copy.axis).first(copy.rank);
  for (Copy::Axis& axis : axes) {
    if (axis.to >= 0) continue;
    copy.source.origin += (axis.size - 1) * axis.from;
    copy.target += (axis.size - 1) * axis.to;
    axis = {axis.size, -axis.from, -axis.to};
  }
  std::ranges::sort(axes, {}, &Copy::Axis::to);

  int rank = 0;
  for (const Copy::Axis axis : axes) {
    if (axis.size == 1) continue;
    Copy::Axis& inner = copy.axis[std::max(rank - 1, 0)];
    if (rank > 0 && axis.from == inner.size * inner.from && axis.to == inner.size * inner.to) {
      inner.size *= axis.size;
    } else {
      copy.axis[rank++] = axis;
    }
  }
  std::ranges::fill(std::span(copy.axis).subspan(rank), Copy::Axis{1, copy.from_size, copy.to_size});
  copy.rank = std::max(rank, 1);
}

/// `x` is already a view with its axes in the order of `out`.
void copy_view(std::string_view operation, const Tensor& x, const Tensor& out, const Context& context) {
  const Checker check(operation, "x", x);
  Argument source = check_aligned(check, "x", x);
  Argument target = check_aligned(check, "out", out);
  check_shape(target, out, x.shape, x.rank, "for this x");
  target.writable().apart_from("x", x);
  const bool converts = x.dtype != out.dtype;
  if (converts) {
    for (Argument* argument : {&source, &target}) {
      argument->dtype(
          {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz, DType::i8});
    }
  }
  if (x.elements() == 0) return;

  Copy copy{.source = memory_of(x),
            .target = static_cast<std::byte*>(out.data),
            .from_size = std::min(size_of(x.dtype), 4),
            .to_size = std::min(size_of(out.dtype), 4),
            .from = converts ? format_of(x.dtype) : Format{},
            .to = converts ? format_of(out.dtype) : Format{},
            .rank = x.rank};
  for (int axis = 0; axis < x.rank; ++axis)
    copy.axis[axis] = {x.shape[axis], stride_bytes(x, axis), stride_bytes(out, axis)};
  if (size_of(x.dtype) == 8) copy.axis[copy.rank++] = {2, 4, 4};  // Each element moves as two words.
  simplify(copy);
  copy_kernels.run(copy, x.device, context);
}

}  // namespace

void permute(const Tensor& x, std::span<const int64_t> dims, const Tensor& out, const Context& context) {
  Tensor view = x;
  uint32_t seen = 0;
  for (int axis = 0; axis < x.rank && std::ssize(dims) == x.rank; ++axis) {
    const int64_t dim = dims[axis] < 0 ? dims[axis] + x.rank : dims[axis];
    if (dim < 0 || dim >= x.rank) break;
    seen |= 1U << dim;
    view.shape[axis] = x.shape[dim];
    view.strides[axis] = x.strides[dim];
  }
  if (std::ssize(dims) != x.rank || seen != (1U << x.rank) - 1) {
    refuse("permute", "dims must name each of the ", x.rank, " axes of x once, found ", List{dims});
  }
  copy_view("permute", view, out, context);
}

void transpose(const Tensor& x, int64_t dim0, int64_t dim1, const Tensor& out, const Context& context) {
  for (const auto& [name, dim] : {std::pair("dim0", dim0), std::pair("dim1", dim1)}) {
    if (dim < -x.rank || dim >= x.rank)
      refuse("transpose", name, " must name one of the ", x.rank, " axes of x, found ", dim);
  }
  copy_view("transpose", with_axes_exchanged(x, (dim0 + x.rank) % x.rank, (dim1 + x.rank) % x.rank), out, context);
}

void convert(const Tensor& x, const Tensor& out, const Context& context) { copy_view("convert", x, out, context); }

}  // namespace tegula
