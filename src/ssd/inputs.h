// The scan's tensors as its tuned kernels read them: by TMA or by copies of 16 bytes, which ask the same. One that they
// cannot read, for its alignment or the order of its axes, is first copied to where they can.
#pragma once

#include <utility>

#include "tegula/layout.h"
#include "tegula/tile/global.h"

#include "ssd/problem.h"

namespace tegula::ssd {

/// x, z, out, B or C.
struct TokenTensor {
  View<4> view;
  std::array<int64_t, 4> shape;

  static TokenTensor per_head(const Problem& problem, const View<4>& view) {
    return {view, {problem.batch, problem.length, problem.heads, problem.head_dim}};
  }
  static TokenTensor per_group(const Problem& problem, const View<4>& view) {
    return {view, {problem.batch, problem.length, problem.groups, problem.state}};
  }

  template <class T>
  [[nodiscard]] tile::GlobalTensor<T, 4> global() const {
    return {view.at<T>(), shape, std::to_array(view.strides)};
  }

  [[nodiscard]] bool suits_tma() const { return global<bf16>().suits_tma(); }
  [[nodiscard]] size_t bytes() const { return shape[0] * shape[1] * shape[2] * shape[3] * sizeof(bf16); }
  [[nodiscard]] Tensor on(Device device) const { return {view.data, view.dtype, device, shape, view.strides}; }
};

/// States move two elements at a time.
inline bool has_aligned_pairs(const View<4>& states) {
  if (!states) return true;
  return states.strides[3] == 1 && (states.strides[0] | states.strides[1] | states.strides[2]) % 2 == 0 &&
         reinterpret_cast<uintptr_t>(states.data) % (size_t{2} * size_of(states.dtype)) == 0;
}

inline bool has_paired_pools(const Problem& problem) {
  return problem.state % 2 == 0 && has_aligned_pairs(problem.initial.states) &&
         has_aligned_pairs(problem.final.states) && has_aligned_pairs(problem.saved.states);
}

inline bool suits_tuned_kernels(const Problem& problem) {
  return problem.x.dtype != DType::f32 && problem.head_dim % 8 == 0 && problem.state % 8 == 0 && problem.state <= 256 &&
         TokenTensor::per_head(problem, problem.out).suits_tma() && has_paired_pools(problem);
}

/// Calls `copy(view, tensor, place)` for each input that needs a copy, and returns the bytes of workspace that those
/// take. `place` is an offset in the workspace; or nothing, for the one of x and z that goes into `out`. The scan reads
/// each chunk of it there before it writes that chunk.
template <class Copy>
size_t for_each_unreadable(Problem& problem, Copy copy) {
  size_t used = 0;
  bool out_is_free = true;
  for (View<4>* view : {&problem.x, &problem.z, &problem.B, &problem.C}) {
    const bool like_out = view == &problem.x || view == &problem.z;
    const TokenTensor tensor =
        like_out ? TokenTensor::per_head(problem, *view) : TokenTensor::per_group(problem, *view);
    if (!*view || tensor.suits_tma()) continue;
    if (like_out && std::exchange(out_is_free, false)) {
      copy(*view, tensor, std::nullopt);
    } else {
      copy(*view, tensor, used);
      used += tensor.bytes();
    }
  }
  return used;
}

inline size_t copied_input_bytes(Problem problem) {
  return for_each_unreadable(problem, [](View<4>&, const TokenTensor&, std::optional<size_t>) {});
}

/// Queues the copies, and gives the problem that reads them.
inline Problem with_readable_inputs(Problem problem, std::byte* workspace, const Resources& resources) {
  for_each_unreadable(problem, [&](View<4>& view, const TokenTensor& tensor, std::optional<size_t> place) {
    const Tensor target = place ? Tensor(workspace + *place, view.dtype, resources.location, tensor.shape)
                                : TokenTensor::per_head(problem, problem.out).on(resources.location);
    convert(tensor.on(resources.location), target, {.stream = resources.stream});
    view = View<4>(target);
  });
  return problem;
}

}  // namespace tegula::ssd
