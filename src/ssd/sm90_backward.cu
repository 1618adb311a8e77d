// What the Hopper scan's backward pass takes, the workspace that it needs, and its launches.
#include "runtime/partial_sums.h"
#include "ssd/inputs.h"
#include "ssd/sm90_backward/boundaries.h"
#include "ssd/sm90_backward/gradients.h"
#include "ssd/sm90_backward/streams.h"
#include "ssd/sm90_backward/weighing.h"

namespace tegula::ssd {
namespace sm90::backward {
namespace {

// dB and dC of more columns would not fit in registers. The columns of a state do not meet, so a larger one is taken in
// parts, whose dx and ddt add up.
constexpr int part_columns = 128;

// How many items to deal each group's heads to. More of them fill the GPU better, but their dB and dC go through
// memory. Times are in nanoseconds, fitted on an H100.
int fastest_shares(const Problem& problem, const Frames& frames, int multiprocessors) {
  constexpr double slab = 3500;
  constexpr double item_start = 4000;
  constexpr double second_launch = 2000;
  constexpr double byte = 1 / 2700.0;
  const int64_t items = int64_t{problem.batch} * frames.per_row * problem.groups;
  const int heads = problem.heads / problem.groups;
  const double share_bytes = 16.0 * static_cast<double>(items) * frame_tokens * std::min(problem.state, part_columns);
  const auto time = [&](int shares) {
    const auto waves = static_cast<double>(ceil_div(items * shares, multiprocessors));
    const double adding = shares == 1 ? 0 : second_launch + shares * share_bytes * byte;
    return waves * (item_start + ceil_div(heads, shares) * frames.head_slabs * slab) + adding;
  };
  int best = 1;
  for (int shares = 2; shares <= std::min(heads, multiprocessors) && items * (shares - 1) < 2 * multiprocessors;
       ++shares) {
    if (time(shares) < time(best)) best = shares;
  }
  return best;
}

// A call, with everything that it keeps in the workspace. Made without one, it only counts the bytes.
class Call {
 public:
  Call(const BackwardProblem& given, const DeviceInfo& device, std::byte* workspace)
      : given_(given), problem_(given), device_(device), workspace_(workspace) {
    for_each_tensor([&](View<4>& view, const TokenTensor& tensor, bool /*is_input*/) {
      if (!tensor.suits_tma()) view = new_like(tensor);
    });
    if (given.z) gated_ = new_like(TokenTensor::per_head(problem_, problem_.x));

    // The forward pass that a gate needs is over before the rest is in use.
    forward_workspace_ = take<std::byte>(0);
    const size_t forward_end = bytes_ + (given.z ? scan_sm90.workspace(ungated(), device) : 0);
    lay_out_frames();
    lay_out_sums();
    bytes_ = std::max(bytes_, forward_end);
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

  void run(const Resources& resources) {
    copy_tensors(true, resources);
    if (problem_.z) {
      scan_sm90.run(ungated(), {device_, resources.stream, forward_workspace_, resources.location});
      launch_stream(Gate{problem_, gated_}, resources.stream);
      problem_.out = gated_;
    }
    const Weighing weighing{problem_, frames_};
    launch(weighing, {.blocks = int64_t{frame_count()} * weighing.frame_blocks(),
                      .stream = resources.stream,
                      .overlap_previous = true});
    for (int column = 0; column < problem_.state; column += part_columns) {
      const BackwardProblem part = state_part(column);
      part.state <= 64 ? run_part<64>(part, column > 0, resources.stream)
                       : run_part<128>(part, column > 0, resources.stream);
    }
    launch_stream(AddFrames{problem_, frame_count(), head_sums_}, resources.stream);
    if (problem_.D_by_channel) {
      launch_stream(ChannelSkips{problem_, frames_.per_row, skips_.data}, resources.stream);
      skips_.add_up_on_gpu(resources.stream);
    }
    copy_tensors(false, resources);
  }

 private:
  [[nodiscard]] int frame_count() const { return problem_.batch * frames_.per_row; }
  [[nodiscard]] int entry_columns() const { return problem_.state <= 64 ? 64 : part_columns; }

  template <class T>
  T* take(size_t count) {
    const size_t start = round_up(bytes_, 128);
    bytes_ = start + count * sizeof(T);
    return workspace_ == nullptr ? nullptr : reinterpret_cast<T*>(workspace_ + start);
  }

  View<4> new_like(const TokenTensor& tensor) {
    return View<4>(Tensor(take<std::byte>(tensor.bytes()), tensor.view.dtype, {}, tensor.shape));
  }

  // Calls `visit(its view in problem_, the tensor as given, is_input)` for each tensor that must suit TMA.
  template <class Visit>
  void for_each_tensor(Visit visit) {
    using P = BackwardProblem;
    const auto each = [&](std::initializer_list<View<4> P::*> members, auto shaped, bool is_input) {
      for (const auto member : members) {
        if (given_.*member) visit(problem_.*member, shaped(given_, given_.*member), is_input);
      }
    };
    each({&P::x, &P::z, &P::out}, TokenTensor::per_head, true);
    each({&P::B, &P::C}, TokenTensor::per_group, true);
    each({&P::dx, &P::dz}, TokenTensor::per_head, false);
    each({&P::dB, &P::dC}, TokenTensor::per_group, false);
  }

  void copy_tensors(bool inputs, const Resources& resources) {
    for_each_tensor([&](const View<4>& view, const TokenTensor& tensor, bool is_input) {
      if (is_input != inputs || tensor.suits_tma()) return;
      const Tensor given = tensor.on(resources.location);
      const Tensor copy = TokenTensor{view, tensor.shape}.on(resources.location);
      convert(inputs ? given : copy, inputs ? copy : given, {.stream = resources.stream});
    });
  }

  [[nodiscard]] Problem ungated() const {
    Problem forward = static_cast<const Problem&>(problem_);
    forward.z = {};
    forward.out = gated_;
    forward.final = {};
    return forward;
  }

  void lay_out_frames() {
    const BackwardProblem& p = problem_;
    const bool inner_ends = p.cu_seqlens || (p.seq_idx && p.initial.slots);
    frames_.per_row = ceil_div(p.length, frame_tokens);
    frames_.most_runs = p.seq_idx ? frame_tokens : p.cu_seqlens ? std::min(p.sequences, frame_tokens) + 2 : 1;
    frames_.head_slabs = ceil_div(p.head_dim, slab_channels);
    frames_.states_in_dx = p.state <= part_columns;
    const int short_frames = p.length % frame_tokens == 0 ? 0 : p.batch;
    frames_.first_state = frame_count();
    frames_.first_initial = frames_.first_state + (frames_.states_in_dx ? short_frames : frame_count());
    frames_.first_final = frames_.first_initial + (inner_ends ? p.initial.size : 0);
    entry_count_ = frames_.first_final + (inner_ends ? p.final.size : 0);

    const size_t count = frame_count();
    frames_.run_counts = take<int>(count);
    frames_.runs = take<FrameRun>(count * frames_.most_runs);
    frames_.ends = take<RunEnds>(count * frames_.most_runs);
    frames_.weights = take<std::byte>(count * p.heads * FrameWeights::bytes);
    frames_.slopes = take<LaneTokens>(count * p.heads * warp_size);
    entries_ = take<bf16>(static_cast<size_t>(entry_count_) * p.heads * entry_columns() * p.head_dim);
  }

  void lay_out_sums() {
    const BackwardProblem& p = problem_;
    shares_ = fastest_shares(p, frames_, device_.multiprocessors);
    const size_t share_floats = size_t{2} * p.batch * p.length * p.groups * entry_columns();
    group_sums_ = take<float>(shares_ == 1 ? 0 : shares_ * share_floats);

    head_sums_ = take<HeadSums>(static_cast<size_t>(frame_count()) * p.heads);
    skips_ = {nullptr, frame_count(), p.D_by_channel ? p.head_dim : 0, p.heads, p.dD, {}};
    skips_.data = take<float>(skips_.bytes() / sizeof(float));
  }

  // The problem of some columns of the state.
  [[nodiscard]] BackwardProblem state_part(int column) const {
    BackwardProblem part = problem_;
    part.state = std::min(problem_.state - column, part_columns);
    for (View<4>* view :
         {&part.B, &part.C, &part.dB, &part.dC, &part.initial.states, &part.final.states, &part.dinitial}) {
      if (*view) view->data = static_cast<std::byte*>(view->data) + column * size_of(view->dtype);
    }
    return part;
  }

  template <int State>
  void run_part(const BackwardProblem& p, bool adds, void* stream) const {
    constexpr int token_axis = 1;
    const auto per_head = [&](const View<4>& view) { return TokenTensor::per_head(p, view).global<bf16>(); };
    const auto per_group = [&](const View<4>& view) { return TokenTensor::per_group(p, view).global<bf16>(); };
    const int64_t head_stride = int64_t{State} * p.head_dim;
    const GlobalTensor<bf16, 4> entries{
        entries_, {entry_count_, State, p.heads, p.head_dim}, {p.heads * head_stride, p.head_dim, head_stride, 1}};
    const Gradients<State> gradients{{.x = {per_head(p.x), token_axis},
                                      .dy = {per_head(p.out), token_axis},
                                      .dx = {per_head(p.dx), token_axis},
                                      .B = {per_group(p.B), token_axis},
                                      .C = {per_group(p.C), token_axis},
                                      .entries = {entries, token_axis},
                                      .states_in_dx = {per_head(p.dx), token_axis},
                                      .problem = p,
                                      .frames = frames_,
                                      .shares = shares_,
                                      .group_sums = group_sums_,
                                      .head_sums = head_sums_,
                                      .adds = adds}};
    const Block<State>& block = gradients.block;

    Boundaries<State> boundaries{.slab_inputs = {block.x, block.dy},
                                 .group_inputs = {block.B, block.C},
                                 .entries = block.entries,
                                 .dx = block.states_in_dx,
                                 .problem = p,
                                 .frames = frames_,
                                 .width = 1};
    if (2 * boundaries.units() > device_.multiprocessors) boundaries.width = max_width;
    const int shared_bytes = boundaries.lay_out(device_.shared_bytes);
    launch(
        boundaries,
        {.blocks = 2 * boundaries.units(), .shared_bytes = shared_bytes, .stream = stream, .overlap_previous = true});
    launch(gradients, {.blocks = std::min(block.items(), device_.multiprocessors),
                       .shared_bytes = Block<State>::shared_bytes,
                       .stream = stream,
                       .overlap_previous = true});
    if (shares_ > 1) launch_stream(AddShares{p, shares_, group_sums_}, stream);
  }

  const BackwardProblem& given_;
  BackwardProblem problem_;  // With copies in the place of tensors that do not suit TMA.
  DeviceInfo device_;
  std::byte* workspace_;
  size_t bytes_ = 0;

  View<4> gated_;  // The output before the gate, and then its gradient.
  std::byte* forward_workspace_ = nullptr;
  Frames frames_{};
  bf16* entries_ = nullptr;  // [entry][head][state][channel]
  int entry_count_ = 0;
  int shares_ = 1;
  float* group_sums_ = nullptr;
  HeadSums* head_sums_ = nullptr;
  PartialSums skips_{};
};

bool supports(const BackwardProblem& p, const DeviceInfo& device) {
  // Sequences that start inside a frame get an entry for each slot, which would be too many for a large pool.
  const bool has_spare_slots = (p.cu_seqlens || p.seq_idx) && p.initial.size > p.initial.entries;
  const int64_t slabs = int64_t{p.batch} * p.heads * ceil_div(p.head_dim, slab_channels);
  return device.capability == 90 && p.x.dtype == DType::bf16 && p.length > 0 && p.head_dim % 8 == 0 &&
         p.state % 8 == 0 && p.state <= 256 && slabs * ceil_div(p.length, int64_t{frame_tokens}) < (1 << 29) &&
         !has_spare_slots && has_aligned_pairs(p.initial.states) && has_aligned_pairs(p.final.states) &&
         has_aligned_pairs(p.dinitial);
}

size_t workspace_bytes(const BackwardProblem& problem, const DeviceInfo& device) {
  return Call(problem, device, nullptr).bytes();
}

void run(const BackwardProblem& problem, const Resources& resources) {
  Call(problem, resources.device, resources.workspace).run(resources);
}

}  // namespace
}  // namespace sm90::backward

const Kernel<BackwardProblem> backward_sm90{"sm90", DeviceKind::gpu, sm90::backward::supports,
                                            sm90::backward::workspace_bytes, sm90::backward::run};

}  // namespace tegula::ssd
