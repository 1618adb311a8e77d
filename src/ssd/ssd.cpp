#include "tegula/ssd.h"

#include <algorithm>
#include <initializer_list>

#include "cpu/level.h"
#include "runtime/check.h"
#include "ssd/problem.h"

namespace tegula {
namespace {

using ssd::Pool;
using ssd::Problem;

const Operation<Problem> scan_kernels("ssd_scan",
                                      {
#if TEGULA_WITH_GPU
                                          &ssd::scan_sm90, &ssd::scan_gpu,
#endif
                                      },
                                      cpu::kernels<Problem>());

// Kernels count tokens, slots and blocks in 32 bits; only offsets have 64.
constexpr int64_t most_entries = int64_t{1} << 30;
constexpr int64_t most_channels = int64_t{1} << 24;
constexpr int64_t most_state = 4096;

constexpr std::initializer_list<DType> float_types = {DType::f32, DType::f16, DType::bf16};
constexpr std::initializer_list<DType> index_types = {DType::i32, DType::i64};

int limited(const Argument& argument, std::string_view what, int64_t size, int64_t most) {
  if (size > most) argument.refuse("must have at most ", most, " ", what, ", found ", size);
  return static_cast<int>(size);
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
  View<2 + sizeof...(Axes)> tokens(std::string_view name, const Tensor& tensor, std::initializer_list<DType> types,
                                   Axes... axes) const {
    Argument argument = check_(name, tensor).dtype(types);
    if (packed_) {
      argument.shape({{"length", p_.length}, axes...});
    } else {
      argument.shape({{"batch", p_.batch}, {"length", p_.length}, axes...});
    }
    View<2 + sizeof...(Axes)> view(tensor);
    if (packed_) std::ranges::rotate(view.strides, std::end(view.strides) - 1);
    return view;
  }

  void read_sizes() {
    Argument x = check_("x", scan_.x).dtype(float_types);
    if (!packed_) x.shape({{"batch"}, {"length"}, {"heads"}, {"head_dim"}});
    const int64_t* shape = &scan_.x.shape[packed_ ? 0 : 1];
    p_.batch = packed_ ? 1 : limited(x, "rows", scan_.x.shape[0], most_entries);
    p_.length = limited(x, "tokens a row", shape[0], most_entries);
    p_.heads = limited(x, "heads", shape[1], most_channels);
    p_.head_dim = limited(x, "channels a head", shape[2], most_channels);
    limited(x, "channels a token", shape[1] * shape[2], most_channels);
    limited(x, "heads in all its rows", p_.batch * shape[1], most_entries);

    tokens("B", scan_.B, {scan_.x.dtype}, Axis{"groups"}, Axis{"state"});
    const Argument B = check_("B", scan_.B);
    p_.groups = limited(B, "groups", scan_.B.shape[scan_.B.rank - 2], most_channels);
    p_.state = limited(B, "state values a group", scan_.B.shape[scan_.B.rank - 1], most_state);
    if (p_.state == 0) B.refuse("must have a state of at least 1, found 0");
    if (p_.groups == 0 || p_.heads % p_.groups != 0) {
      B.refuse("must have a number of groups that divides the ", p_.heads, " heads, found ", p_.groups);
    }
  }

  void read_tokens() {
    const Axis heads{"heads", p_.heads};
    const Axis head_dim{"head_dim", p_.head_dim};
    const Axis groups{"groups", p_.groups};
    const Axis state{"state", p_.state};
    const DType type = scan_.x.dtype;
    p_.x = tokens("x", scan_.x, {type}, heads, head_dim);
    p_.dt = tokens("dt", scan_.dt, float_types, heads);
    p_.B = tokens("B", scan_.B, {type}, groups, state);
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
    if (!(scan_.dt_min <= scan_.dt_max)) {
      refuse("ssd_scan", "dt_limit must be a lower and an upper bound, found ", scan_.dt_min, " and ", scan_.dt_max);
    }
    p_.A = View<1>(scan_.A);
    p_.D = View<2>(scan_.D);
    p_.dt_bias = View<1>(scan_.dt_bias);
    p_.step_rule = {.use_softplus = scan_.dt_softplus, .low = scan_.dt_min, .high = scan_.dt_max};
  }

  // Checks a list of indices, and gives its length.
  [[nodiscard]] int indices(std::string_view name, const Tensor& tensor, Axis axis) const {
    return limited(check_(name, tensor).dtype(index_types).shape({axis}), "entries", tensor.shape[0], most_entries);
  }

  void read_sequences() {
    if (scan_.cu_seqlens) {
      const Argument starts = check_("cu_seqlens", *scan_.cu_seqlens);
      p_.sequences = indices("cu_seqlens", *scan_.cu_seqlens, {"sequences + 1"}) - 1;
      if (p_.sequences < 0) starts.refuse("must have at least 1 entry, found 0");
      if (p_.batch != 1) starts.refuse("needs a batch of 1, found ", p_.batch);
      if (scan_.seq_idx) starts.refuse("must not be given together with seq_idx, found both");
      p_.cu_seqlens = View<1>(scan_.cu_seqlens);
    }
    if (scan_.seq_idx) p_.seq_idx = tokens("seq_idx", *scan_.seq_idx, index_types);
    if (scan_.save_positions.has_value() != scan_.saved.has_value()) {
      refuse("ssd_scan", "save_positions and saved_states must be given together, found only one");
    }
    if (scan_.save_positions) p_.saves = indices("save_positions", *scan_.save_positions, {"saves"});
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
    const int size = limited(states, "slots", given->states.shape[0], most_entries);
    return {.states = View<4>(given->states),
            .slots = View<1>(given->slots),
            .size = size,
            .entries = given->slots ? indices(slots_name, *given->slots, slot_entries) : size,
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

bool has_no_channels(const Problem& problem) {
  return problem.batch == 0 || problem.heads == 0 || problem.head_dim == 0;
}

}  // namespace

size_t ssd_scan_workspace(const SsdScan& scan, std::string_view kernel) {
  const Problem problem = ScanChecks(scan).problem();
  return has_no_channels(problem) ? 0 : scan_kernels.workspace(problem, scan.x.device, kernel);
}

void ssd_scan(const SsdScan& scan, const Context& context) {
  const Problem problem = ScanChecks(scan).problem();
  if (!has_no_channels(problem)) scan_kernels.run(problem, scan.x.device, context);
}

}  // namespace tegula
