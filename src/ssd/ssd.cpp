#include "tegula/ssd.h"

#include <algorithm>
#include <initializer_list>

#include "cpu/level.h"
#include "runtime/operands.h"
#include "ssd/problem.h"
#include "ssd/step_problem.h"

namespace tegula {
namespace {

using ssd::Pool;
using ssd::Problem;
using ssd::StepProblem;

const Operation<Problem> scan_kernels("ssd_scan",
                                      {
#if TEGULA_WITH_GPU
                                          &ssd::scan_sm90,
                                          &ssd::scan_gpu,
#endif
                                      },
                                      cpu::kernels<Problem>());

const Operation<StepProblem> step_kernels("ssd_step",
                                          {
#if TEGULA_WITH_GPU
                                              &ssd::step_gpu,
#endif
                                          },
                                          cpu::kernels<StepProblem>());

constexpr int64_t most_channels = int64_t{1} << 24;

constexpr std::initializer_list<DType> float_types = {DType::f32, DType::f16, DType::bf16};
constexpr std::initializer_list<DType> index_types = {DType::i32, DType::i64};

int state_size(const Argument& argument, int64_t size) {
  if (size == 0) argument.refuse("must have a state of at least 1 value, found 0");
  return counted(argument, "state values a channel", size, ssd::most_state);
}

int group_count(const Argument& B, int64_t groups, int heads) {
  if (groups == 0 || heads % groups != 0) {
    B.refuse("must have a number of groups that divides the ", heads, " heads, found ", groups);
  }
  return counted(B, "groups", groups, most_channels);
}

// Checks a list of indices, and gives its length.
int indices(const Checker& check, std::string_view name, const Tensor& tensor, Axis axis) {
  return counted(check(name, tensor).dtype(index_types).shape({axis}), "entries", tensor.shape[0]);
}

StepRule step_rule(std::string_view operation, bool softplus, float low, float high) {
  if (!(low <= high)) refuse(operation, "dt_limit must be a lower and an upper bound, found ", low, " and ", high);
  return {.use_softplus = softplus, .low = low, .high = high};
}

// A view with one more axis, of stride 0, if `absent`. The tensor's own axes leave room for it.
template <int Rank>
View<Rank> with_axis(View<Rank> view, int axis, bool absent) {
  if (absent) std::ranges::rotate(view.strides + axis, view.strides + Rank - 1, view.strides + Rank);
  return view;
}

// A tensor argument under its name. It points nowhere if the argument was left out.
struct Named {
  const char* name;
  const Tensor* tensor;

  Named(const char* name, const Tensor& tensor) : name(name), tensor(&tensor) {}
  Named(const char* name, const std::optional<Tensor>& tensor) : name(name), tensor(tensor ? &*tensor : nullptr) {}
  Named(const char* name, const std::optional<StatePool>& pool) : name(name), tensor(pool ? &pool->states : nullptr) {}
};

void check_apart(const Checker& check, std::initializer_list<Named> written, std::initializer_list<Named> others) {
  for (const Named& output : written) {
    if (output.tensor == nullptr) continue;
    Argument argument = check(output.name, *output.tensor);
    for (const Named& other : others) {
      if (other.tensor != nullptr) argument.apart_from(other.name, *other.tensor);
    }
  }
}

class ScanChecks {
 public:
  explicit ScanChecks(const SsdScan& scan) : scan_(scan), check_("ssd_scan", "x", scan.x), packed_(scan.x.rank == 3) {}

  Problem problem() {
    read_sizes();
    read_tokens();
    read_parameters();
    read_sequences();
    read_pools();
    check_apart(check_, {{"out", scan_.out}, {"final_states", scan_.final}, {"saved_states", scan_.saved}},
                {{"x", scan_.x}, {"dt", scan_.dt}, {"B", scan_.B}, {"C", scan_.C}, {"z", scan_.z}});
    check_apart(check_, {{"out", scan_.out}},
                {{"initial_states", scan_.initial}, {"final_states", scan_.final}, {"saved_states", scan_.saved}});
    return p_;
  }

 private:
  // Checks a tensor of [batch, length, axes...], whose batch axis is absent if x's is.
  template <class... Axes>
  [[nodiscard]] View<2 + sizeof...(Axes)> tokens(std::string_view name, const Tensor& tensor,
                                                 std::initializer_list<DType> types, Axes... axes) const {
    Argument argument = check_(name, tensor).dtype(types);
    if (packed_) {
      argument.shape({{"length", p_.length}, axes...});
    } else {
      argument.shape({{"batch", p_.batch}, {"length", p_.length}, axes...});
    }
    return with_axis(View<2 + sizeof...(Axes)>(tensor), 0, packed_);
  }

  void read_sizes() {
    Argument x = check_("x", scan_.x).dtype(float_types);
    if (!packed_) x.shape({{"batch"}, {"length"}, {"heads"}, {"head_dim"}});
    const int64_t* shape = &scan_.x.shape[packed_ ? 0 : 1];
    p_.batch = packed_ ? 1 : counted(x, "rows", scan_.x.shape[0]);
    p_.length = counted(x, "tokens a row", shape[0]);
    p_.heads = counted(x, "heads", shape[1], most_channels);
    p_.head_dim = counted(x, "channels a head", shape[2], most_channels);
    counted(x, "channels a token", shape[1] * shape[2], most_channels);
    counted(x, "heads in all its rows", p_.batch * shape[1]);

    p_.B = tokens("B", scan_.B, {scan_.x.dtype}, Axis{"groups"}, Axis{"state"});
    const Argument B = check_("B", scan_.B);
    p_.groups = group_count(B, scan_.B.shape[scan_.B.rank - 2], p_.heads);
    p_.state = state_size(B, scan_.B.shape[scan_.B.rank - 1]);
  }

  void read_tokens() {
    const Axis heads{"heads", p_.heads};
    const Axis head_dim{"head_dim", p_.head_dim};
    const Axis groups{"groups", p_.groups};
    const Axis state{"state", p_.state};
    const DType type = scan_.x.dtype;
    p_.x = tokens("x", scan_.x, {type}, heads, head_dim);
    p_.dt = tokens("dt", scan_.dt, float_types, heads);
    p_.C = tokens("C", scan_.C, {type}, groups, state);
    if (scan_.z) p_.z = tokens("z", *scan_.z, {type}, heads, head_dim);
    p_.out = tokens("out", scan_.out, {type}, heads, head_dim);
    check_("out", scan_.out).writable();
  }

  void read_parameters() {
    const Axis heads{"heads", p_.heads};
    check_("A", scan_.A).dtype(float_types).shape({heads});
    if (scan_.dt_bias) check_("dt_bias", *scan_.dt_bias).dtype(float_types).shape({heads});
    if (scan_.D) {
      Argument D = check_("D", *scan_.D).dtype(float_types);
      scan_.D->rank == 1 ? D.shape({heads}) : D.shape({heads, {"head_dim", p_.head_dim}});
    }
    p_.A = View<1>(scan_.A);
    p_.D = View<2>(scan_.D);
    p_.dt_bias = View<1>(scan_.dt_bias);
    p_.step_rule = step_rule("ssd_scan", scan_.dt_softplus, scan_.dt_min, scan_.dt_max);
  }

  void read_sequences() {
    if (scan_.cu_seqlens) {
      const Argument starts = check_("cu_seqlens", *scan_.cu_seqlens);
      const int entries = indices(check_, "cu_seqlens", *scan_.cu_seqlens, {"sequences + 1"});
      p_.sequences = packed_sequences(starts, entries, p_.batch, scan_.seq_idx.has_value());
      p_.cu_seqlens = View<1>(scan_.cu_seqlens);
    }
    if (scan_.seq_idx) p_.seq_idx = tokens("seq_idx", *scan_.seq_idx, index_types);
    if (scan_.save_positions.has_value() != scan_.saved.has_value()) {
      refuse("ssd_scan", "save_positions and saved_states must be given together, found only one");
    }
    if (scan_.save_positions) p_.saves = indices(check_, "save_positions", *scan_.save_positions, {"saves"});
    p_.save_positions = View<1>(scan_.save_positions);
  }

  [[nodiscard]] Pool pool(const std::optional<StatePool>& given, std::string_view name, std::string_view slots_name,
                          Axis entries, Axis slot_entries) const {
    if (!given) return {};
    const Argument states = check_(name, given->states)
                                .dtype(float_types)
                                .shape({given->slots ? Axis{"slots"} : entries,
                                        {"heads", p_.heads},
                                        {"head_dim", p_.head_dim},
                                        {"state", p_.state}});
    const int size = counted(states, "slots", given->states.shape[0]);
    return {.states = View<4>(given->states),
            .slots = View<1>(given->slots),
            .size = size,
            .entries = given->slots ? indices(check_, slots_name, *given->slots, slot_entries) : size,
            .pad_slot = scan_.pad_slot};
  }

  void read_pools() {
    const Axis entries = scan_.cu_seqlens ? Axis{"sequences", p_.sequences} : Axis{"batch", p_.batch};
    const Axis slot_entries = scan_.seq_idx ? Axis{"sequences"} : entries;
    p_.initial = pool(scan_.initial, "initial_states", "initial_slots", entries, slot_entries);
    p_.final = pool(scan_.final, "final_states", "final_slots", entries, slot_entries);
    p_.saved = pool(scan_.saved, "saved_states", "saved_slots", {"saves", p_.saves}, {"saves", p_.saves});
    if (scan_.final) check_("final_states", scan_.final->states).writable();
    if (scan_.saved) check_("saved_states", scan_.saved->states).writable();

    // With no tokens there is no label to read, so none that names a slot.
    if (scan_.seq_idx && p_.length == 0) {
      p_.seq_idx = {};
      if (p_.initial.slots) p_.initial = {};
      if (p_.final.slots) p_.final = {};
    }
  }

  const SsdScan& scan_;
  Checker check_;
  bool packed_;
  Problem p_{};
};

class StepChecks {
 public:
  explicit StepChecks(const SsdStep& step)
      : step_(step),
        check_("ssd_step", "state", step.state),
        headless_(step.state.rank == 3),
        single_(step.x.rank != step.state.rank) {}

  StepProblem problem() {
    read_sizes();
    read_tokens();
    read_parameters();
    read_slots();
    check_apart(check_, {{"out", step_.out}, {"state", step_.state}},
                {{"x", step_.x}, {"dt", step_.dt}, {"B", step_.B}, {"C", step_.C}, {"z", step_.z}});
    check_("out", step_.out).writable().apart_from("state", step_.state);
    return p_;
  }

 private:
  // Checks a tensor of [batch, tokens, axes...], whose tokens axis is absent if x's is.
  template <class... Axes>
  [[nodiscard]] View<4> tokens(std::string_view name, const Tensor& tensor, Axes... axes) const {
    Argument argument = check_(name, tensor).dtype(float_types);
    single_ ? argument.shape({batch_, axes...}) : argument.shape({batch_, tokens_, axes...});
    return with_axis(with_axis(View<4>(tensor), 1, single_), 2, headless_);
  }

  // The same for [batch, tokens, outer, inner], where the Mamba-1 form has no outer axis.
  [[nodiscard]] View<4> lines(std::string_view name, const Tensor& tensor, Axis outer, Axis inner) const {
    return headless_ ? tokens(name, tensor, inner) : tokens(name, tensor, outer, inner);
  }

  void read_sizes() {
    Argument state = check_("state", step_.state).dtype(float_types).writable();
    if (!headless_) state.shape({{"slots"}, {"heads"}, {"head_dim"}, {"state"}});
    const int64_t* last = &step_.state.shape[step_.state.rank - 1];
    p_.heads = headless_ ? 1 : counted(state, "heads", last[-2], most_channels);
    p_.head_dim = counted(state, "channels", last[-1], most_channels / std::max(p_.heads, 1));
    p_.state = state_size(state, last[0]);
    heads_.size = p_.heads;
    channels_ = {headless_ ? "channels" : "head_dim", p_.head_dim};

    p_.x = lines("x", step_.x, heads_, channels_);
    const Argument x = check_("x", step_.x);
    batch_.size = p_.batch = counted(x, "rows", step_.x.shape[0], most_counted / std::max(p_.heads, 1));
    tokens_.size = p_.tokens = single_ ? 1 : counted(x, "tokens a row", step_.x.shape[1], ssd::most_step_tokens);
    if (p_.tokens == 0) x.refuse("must have at least 1 token a row, found 0");
  }

  void read_tokens() {
    const Axis state{"state", p_.state};
    p_.B = lines("B", step_.B, {"groups"}, state);
    p_.groups = headless_ ? 1 : group_count(check_("B", step_.B), step_.B.shape[step_.B.rank - 2], p_.heads);
    p_.C = lines("C", step_.C, {"groups", p_.groups}, state);
    const bool dt_by_head = !headless_ && step_.dt.rank < step_.x.rank;
    p_.dt = dt_by_head ? tokens("dt", step_.dt, heads_) : lines("dt", step_.dt, heads_, channels_);
    if (step_.z) p_.z = lines("z", *step_.z, heads_, channels_);
    p_.out = lines("out", step_.out, heads_, channels_);
  }

  // Checks a parameter of [heads] or [heads, head_dim, axes...]; in the Mamba-1 form, of [channels, axes...].
  template <class... Axes>
  [[nodiscard]] View<2 + sizeof...(Axes)> parameter(std::string_view name, const Tensor& tensor, Axes... axes) const {
    Argument argument = check_(name, tensor).dtype(float_types);
    if (headless_) {
      argument.shape({channels_, axes...});
    } else {
      tensor.rank == 1 ? argument.shape({heads_}) : argument.shape({heads_, channels_, axes...});
    }
    return with_axis(View<2 + sizeof...(Axes)>(tensor), 0, headless_);
  }

  void read_parameters() {
    p_.A = parameter("A", step_.A, Axis{"state", p_.state});
    if (step_.D) p_.D = parameter("D", *step_.D);
    if (step_.dt_bias) p_.dt_bias = parameter("dt_bias", *step_.dt_bias);
    p_.step_rule = step_rule("ssd_step", step_.dt_softplus, step_.dt_min, step_.dt_max);
  }

  void read_slots() {
    const Argument state = check_("state", step_.state);
    const int size = counted(state, "slots", step_.state.shape[0]);
    if (!step_.slots && size != p_.batch) {
      state.refuse("must have a slot for each of the ", p_.batch, " rows unless slots are given, found ", size);
    }
    p_.pool = {.states = with_axis(View<4>(step_.state), 1, headless_),
               .slots = View<1>(step_.slots),
               .size = size,
               .entries = step_.slots ? indices(check_, "slots", *step_.slots, batch_) : size,
               .pad_slot = step_.pad_slot};
    if (!step_.write_slots) return;
    Argument write_slots = check_("write_slots", *step_.write_slots).dtype(index_types);
    p_.writes_each_token = step_.write_slots->rank == 2;
    p_.writes_each_token ? write_slots.shape({batch_, tokens_}) : write_slots.shape({batch_});
    p_.write_slots = View<2>(step_.write_slots);
  }

  const SsdStep& step_;
  Checker check_;
  bool headless_;
  bool single_;
  Axis batch_{"batch"};
  Axis tokens_{"tokens"};
  Axis heads_{"heads"};
  Axis channels_{};
  StepProblem p_{};
};

bool has_no_channels(const auto& problem) { return problem.batch == 0 || problem.heads == 0 || problem.head_dim == 0; }

}  // namespace

size_t ssd_scan_workspace(const SsdScan& scan, std::string_view kernel) {
  const Problem problem = ScanChecks(scan).problem();
  return has_no_channels(problem) ? 0 : scan_kernels.workspace(problem, scan.x.device, kernel);
}

void ssd_scan(const SsdScan& scan, const Context& context) {
  const Problem problem = ScanChecks(scan).problem();
  if (!has_no_channels(problem)) scan_kernels.run(problem, scan.x.device, context);
}

void ssd_step(const SsdStep& step, const Context& context) {
  const StepProblem problem = StepChecks(step).problem();
  if (!has_no_channels(problem)) step_kernels.run(problem, step.state.device, context);
}

}  // namespace tegula
