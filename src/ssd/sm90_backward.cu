// What the Hopper scan's backward pass takes, the workspace that it needs, and its launches.
#include "runtime/partial_sums.h"
#include "ssd/inputs.h"
#include "ssd/sm90_backward/boundaries.h"
#include "ssd/sm90_backward/gradients.h"
#include "ssd/sm90_backward/plan.h"
#include "ssd/sm90_backward/streams.h"
#include "ssd/sm90_backward/weighing.h"

namespace tegula::ssd {
namespace sm90::backward {
namespace {

// A call, with everything that it keeps in the workspace. Made without one, it only counts the bytes.
template <Half T>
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
      launch_stream(Gate<T>{problem_, gated_}, resources.stream);
      problem_.out = gated_;
    }
    const Weighing weighing{problem_, frames_};
    launch(weighing, {.blocks = int64_t{frame_count()} * weighing.frame_blocks(),
                      .stream = resources.stream,
                      .overlap_previous = true});
    for_each_round([&](Round round) { run_round(round, resources.stream); });
    if (problem_.D_by_channel) {
      launch_stream(ChannelSkips<T>{problem_, frames_.per_row, skips_.data}, resources.stream);
      skips_.add_up_on_gpu(resources.stream);
    }
    copy_tensors(false, resources);
  }

 private:
  [[nodiscard]] int frame_count() const { return problem_.batch * frames_.per_row; }

  template <class Item>
  Item* take(size_t count) {
    const size_t start = round_up(bytes_, 128);
    bytes_ = start + count * sizeof(Item);
    return workspace_ == nullptr ? nullptr : reinterpret_cast<Item*>(workspace_ + start);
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
    frames_.state_parts = ceil_div(p.state, part_columns);
    frames_.states_in_dx = p.state <= part_columns;
    // A frame's first run would overwrite the gradient of its last.
    frames_.gradients_in_dx = p.state <= half_tokens && frames_.most_runs == 1;
    frames_.per_round = frames_.gradients_in_dx ? frames_.per_row : round_frames(p, frames_, device_.multiprocessors);
    frames_.first_state = p.batch * (frames_.gradients_in_dx ? 1 : frames_.per_round);
    const int short_frames = p.length % frame_tokens == 0 ? 0 : p.batch;
    frames_.first_initial = frames_.first_state + (frames_.states_in_dx ? short_frames : frame_count());
    frames_.first_final = frames_.first_initial + (inner_ends ? p.initial.size : 0);
    entry_count_ = frames_.first_final + (inner_ends ? p.final.size : 0);

    const size_t count = frame_count();
    frames_.run_counts = take<int>(count);
    frames_.runs = take<ListedRun>(count * frames_.most_runs);
    frames_.carried =
        take<float>(frames_.per_round < frames_.per_row ? slabs_of(p) * slab_channels * padded_state(p) : 0);
    frames_.weights = take<std::byte>(count * p.heads * FrameWeights::bytes);
    frames_.slopes = take<LaneTokens>(count * p.heads * warp_size);
    if (needs_scaling<T>)
      frames_.extents = take<Extents>(count * frames_.most_runs * p.heads * frames_.head_slabs * frames_.state_parts);
    entries_ = take<T>(static_cast<size_t>(entry_count_) * p.heads * padded_state(p) * p.head_dim);
  }

  void lay_out_sums() {
    const BackwardProblem& p = problem_;
    int slots = 0;
    for_each_round([&](Round round) { slots = std::max(slots, deal_of(round).slots()); });
    parts_ = take<Part::Quad>(static_cast<size_t>(slots) * Part::size(tile_columns(p)));
    if (frames_.most_runs > 1) cuts_ = take<int>(device_.multiprocessors + 1);

    head_sums_ = take<HeadSums>(static_cast<size_t>(frame_count()) * p.heads);
    skips_ = {nullptr, frame_count(), p.D_by_channel ? p.head_dim : 0, p.heads, p.dD, {}};
    skips_.data = take<float>(skips_.bytes() / sizeof(float));
  }

  template <class Visit>
  void for_each_round(Visit visit) const {
    for (int first = (frames_.per_row - 1) / frames_.per_round * frames_.per_round; first >= 0;
         first -= frames_.per_round) {
      visit(Round{first, std::min(frames_.per_round, frames_.per_row - first)});
    }
  }

  [[nodiscard]] Deal deal_of(Round round) const {
    Deal deal = fastest_deal(problem_, frames_, round, device_.multiprocessors);
    deal.cuts = cuts_;
    deal.parts = parts_;
    return deal;
  }

  // The problem of some columns of the state.
  [[nodiscard]] BackwardProblem state_part(int column) const {
    BackwardProblem part = problem_;
    part.state = std::min(problem_.state - column, part_columns);
    for (View<4>* view : {&part.B, &part.C, &part.dB, &part.dC}) view->data = view->at<T>(0, 0, 0, column);
    return part;
  }

  static constexpr int token_axis = 1;

  template <class Tile>
  static TmaView<Tile, 4> per_head(const Problem& p, const View<4>& view) {
    return {TokenTensor::per_head(p, view).template global<T>(), token_axis};
  }
  template <class Tile = FrameTile<T>>
  static TmaView<Tile, 4> per_group(const Problem& p, const View<4>& view) {
    return {TokenTensor::per_group(p, view).template global<T>(), token_axis};
  }

  template <int State>
  [[nodiscard]] StateView<T, State> entries(int column) const {
    const Problem& p = problem_;
    const int64_t head_stride = int64_t{padded_state(p)} * p.head_dim;
    return {{entries_ + int64_t{column} * p.head_dim,
             {entry_count_, padded_state(p) - column, p.heads, p.head_dim},
             {p.heads * head_stride, p.head_dim, head_stride, 1}},
            token_axis};
  }

  template <int State>
  void find_boundaries(Round round, int width, void* stream) const {
    const BackwardProblem& p = problem_;
    Boundaries<T, State> boundaries{.slab_inputs = {per_head<FrameTile<T>>(p, p.x), per_head<FrameTile<T>>(p, p.out)},
                                    .group_inputs = {per_group(p, p.B), per_group(p, p.C)},
                                    .entries = entries<State>(0),
                                    .dx = per_head<StateTile<T, State>>(p, p.dx),
                                    .problem = p,
                                    .frames = frames_,
                                    .round = round,
                                    .width = width,
                                    .column_parts = padded_state(p) / State};
    const int shared_bytes = boundaries.lay_out(device_.shared_bytes);
    launch(boundaries,
           {.blocks = boundaries.blocks(), .shared_bytes = shared_bytes, .stream = stream, .overlap_previous = true});
  }

  template <int State, int... Channels>
  void find_gradients(const Deal& deal, int column, void* stream) const {
    using HalfTile = typename Block<T, State>::HalfTile;
    const BackwardProblem p = state_part(column);
    const Gradients<T, State, Channels...> gradients{
        {.x = per_head<FrameTile<T>>(p, p.x),
         .dy = per_head<FrameTile<T>>(p, p.out),
         .outputs = {per_head<HalfTile>(p, p.dx), per_group<HalfTile>(p, p.dB), per_group<HalfTile>(p, p.dC)},
         .B = per_group(p, p.B),
         .C = per_group(p, p.C),
         .states = {entries<State>(column), per_head<StateTile<T, State>>(p, p.dx)},
         .problem = p,
         .frames = frames_,
         .deal = deal,
         .head_sums = head_sums_,
         .adds = column > 0}};
    launch(gradients, {.blocks = deal.blocks,
                       .shared_bytes = Block<T, State>::shared_bytes,
                       .stream = stream,
                       .overlap_previous = true});
    const bool is_last = deal.round.first == 0 && column + part_columns >= problem_.state;
    launch_stream(Both<AddFrames, AddParts<T>>{{p, is_last ? frame_count() : 0, head_sums_}, {p, deal, State}}, stream);
  }

  void run_round(Round round, void* stream) const {
    const Deal deal = deal_of(round);
    if (deal.cuts != nullptr) launch_stream(FindCuts{frames_, deal, problem_.heads}, stream);

    const ScanShape scans = fastest_scans(problem_, frames_, round, device_.multiprocessors);
    scans.columns == 64 ? find_boundaries<64>(round, scans.width, stream)
                        : find_boundaries<128>(round, scans.width, stream);
    for (int column = 0; column < problem_.state; column += part_columns) {
      // Heads that leave most of a slab empty have kernels that skip the zeros.
      if (tile_columns(problem_) == 64) {
        find_gradients<64, slab_channels>(deal, column, stream);
      } else if (problem_.head_dim <= 32) {
        find_gradients<128, 32>(deal, column, stream);
      } else if (problem_.head_dim > slab_channels && problem_.head_dim <= slab_channels + 16) {
        find_gradients<128, slab_channels, 16>(deal, column, stream);
      } else {
        find_gradients<128, slab_channels>(deal, column, stream);
      }
    }
  }

  const BackwardProblem& given_;
  BackwardProblem problem_;  // With copies in the place of tensors that do not suit TMA.
  DeviceInfo device_;
  std::byte* workspace_;
  size_t bytes_ = 0;

  View<4> gated_;  // The output before the gate, and then its gradient.
  std::byte* forward_workspace_ = nullptr;
  Frames frames_{};
  T* entries_ = nullptr;  // [entry][head][state][channel]
  int entry_count_ = 0;
  Part::Quad* parts_ = nullptr;
  int* cuts_ = nullptr;
  HeadSums* head_sums_ = nullptr;
  PartialSums skips_{};
};

bool supports(const BackwardProblem& p, const DeviceInfo& device) {
  // Sequences that start inside a frame get an entry for each slot, which would be too many for a large pool.
  const bool has_spare_slots = (p.cu_seqlens || p.seq_idx) && p.initial.size > p.initial.entries;
  return device.capability == 90 && p.x.dtype != DType::f32 && p.length > 0 && p.head_dim % 8 == 0 &&
         p.state % 8 == 0 && p.state <= 256 && slabs_of(p) * ceil_div(p.length, int64_t{frame_tokens}) < (1 << 29) &&
         !has_spare_slots && has_aligned_pairs(p.initial.states) && has_aligned_pairs(p.final.states) &&
         has_aligned_pairs(p.dinitial);
}

size_t workspace_bytes(const BackwardProblem& problem, const DeviceInfo& device) {
  return with_half_type(problem.x.dtype, [&]<class T>() { return Call<T>(problem, device, nullptr).bytes(); });
}

void run(const BackwardProblem& problem, const Resources& resources) {
  with_half_type(problem.x.dtype,
                 [&]<class T>() { Call<T>(problem, resources.device, resources.workspace).run(resources); });
}

}  // namespace
}  // namespace sm90::backward

const Kernel<BackwardProblem> backward_sm90{"sm90", DeviceKind::gpu, sm90::backward::supports,
                                            sm90::backward::workspace_bytes, sm90::backward::run};

}  // namespace tegula::ssd
