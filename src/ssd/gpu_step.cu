// The step on a GPU. It is bound by reading and writing the state, so a block first starts copying its part of that to
// shared memory, which holds far more bytes in flight than registers can, and works out the rest while it waits.
//
// A block has some channels of one head. A team of lanes shares each channel's state, and each lane takes the same
// columns of `depth` channels.
#include <algorithm>
#include <bit>

#include "tegula/math/divider.h"
#include "tegula/math/integer.h"

#include "ssd/gpu_step_access.h"
#include "ssd/recurrence.h"
#include "ssd/step_problem.h"

namespace tegula::ssd {
namespace step {
namespace {

/// What one token does to a channel.
struct alignas(16) Update {
  Decay<float> decay;
  float step;
  float input;  ///< step * x
};

/// What becomes of a channel's S @ C.
struct Output {
  float skip = 0;
  float gate = 1;
};

/// A block's share of the work.
struct Place {
  int row;
  int head;
  int group;
  int first_channel;
  int channels;
};

/// What a lane loads or stores at once.
struct Piece {
  int index;  ///< Among the lane's channels.
  int column;
  int held;        ///< Its place in shared memory, which no other thread touches.
  int64_t offset;  ///< Its place in the pool.
};

/// Each form is a kernel of its own, since the first runs short of instruction slots if it carries the others' code.
enum class Form : uint8_t {
  one_token,  ///< With one decay for each channel, as is the next.
  several_tokens,
  one_token_by_element,
  any,
};

template <class Access, Form Kind>
class Step {
 public:
  static constexpr int threads = 128;
  static constexpr int blocks_per_multiprocessor = Kind != Form::one_token ? 8 : Access::width > 4 ? 10 : 12;

  Step(const StepProblem& problem, const DeviceInfo& device)
      : p_(problem), heads_(p_.heads), group_heads_(p_.heads / p_.groups) {
    // Smaller shares pay more for the work around the state. Larger ones end less evenly.
    constexpr int share_bytes = 8192;
    const int channel_bytes = ceil_div(p_.state, width) * sizeof(Raw);
    const unsigned fitting = std::bit_floor<unsigned>(share_bytes / channel_bytes);
    const unsigned wanted = std::min(fitting, std::bit_ceil<unsigned>(p_.head_dim));
    const int channels = std::clamp<unsigned>(wanted, threads * depth / tile::warp_size, threads);
    team_bits_ = std::countr_zero<unsigned>(threads * depth / channels);
    channel_spacing_ = (threads >> team_bits_) * p_.pool.states.strides[2];
    channel_blocks_ = Divider(ceil_div(p_.head_dim, channels));

    // About what memory delivers in the gap between two kernels.
    constexpr int early_bytes = 32 * 1024;
    const bool is_dense = width > 1 && p_.pool.states.strides[2] == p_.state;
    early_blocks_ = is_dense ? device.multiprocessors * (early_bytes / (channels * channel_bytes)) : 0;
    lay_out_shared(channels);
  }

  void launch(void* stream) const {
    tile::launch(*this, {.blocks = int64_t{p_.batch} * p_.heads * channel_blocks_.divisor(),
                         .shared_bytes = shared_bytes_,
                         .stream = stream,
                         .overlap_previous = true});
  }

  TEGULA_DEVICE void operator()() const {
    const Place place = find_place();
    const int64_t inside = p_.pool.states.offset(0, place.head, place.first_channel + own_channel(0), first_column());
    const bool is_early = tile::block_index() < early_blocks_;
    if (is_early && tile::thread_index() == 0) prefetch_state(place);
    tile::wait_for_previous_grid();
    if (is_early && p_.pool.slots) tile::forget_cached_loads();
    tile::allow_next_grid();

    const int read_slot = p_.pool.slot_of(place.row);
    if (p_.is_padding(place.row, read_slot)) {
      TEGULA_NO_UNROLL
      for (int token = 0; token < p_.tokens; ++token) write_output(place, token, 0);
      return;
    }
    const int64_t source = inside + std::max(read_slot, 0) * p_.pool.states.strides[0];
    for_each_own(
        place, source, [](int /*column*/) {},
        [&](Piece piece) {
          Access::start_load(shared<Raw>(0).at(piece.held), p_.pool.states, piece.offset, read_slot != no_slot);
        });
    tile::commit_copies();

    TEGULA_NO_UNROLL
    for (int token = 0; token < tokens(); ++token) {
      const Output output = stage(place, token);
      const int write_slot = p_.write_slot(place.row, token, read_slot);
      tile::sync_block();
      tile::wait_copies();
      advance(place, token, write_slot != no_slot, inside + write_slot * p_.pool.states.strides[0]);
      tile::sync_block();
      if (tile::thread_index() >= place.channels) continue;
      write_output(place, token, (shared<float>(sums_at_).load(tile::thread_index()) + output.skip) * output.gate);
    }
  }

 private:
  static constexpr int depth = Access::width == 1 ? 1 : 2;
  static constexpr bool by_element = Kind == Form::one_token_by_element || Kind == Form::any;
  static constexpr int width = Access::width;
  using Raw = typename Access::Raw;
  using Values = Columns<width>;

  template <class T>
  TEGULA_DEVICE static tile::SharedArray<T> shared(int at) {
    return {tile::shared_memory() + at};
  }

  void lay_out_shared(int channels) {
    const int held = ceil_div(p_.state, width << team_bits_) * depth * threads;
    const int loaded_bytes = held * sizeof(Raw);
    const int columns_bytes = round_up(p_.state * sizeof(float), 16);

    // A float32 state is carried from token to token where it was loaded.
    carried_at_ = sizeof(Raw) == sizeof(Values) || p_.tokens == 1 ? 0 : loaded_bytes;
    B_at_ = loaded_bytes + (carried_at_ == 0 ? 0 : held * sizeof(Values));
    C_at_ = B_at_ + columns_bytes;
    updates_at_ = C_at_ + columns_bytes;
    sums_at_ = updates_at_ + channels * sizeof(Update);
    shared_bytes_ = sums_at_ + channels * sizeof(float);
  }

  [[nodiscard]] TEGULA_DEVICE int tokens() const {
    return Kind == Form::several_tokens || Kind == Form::any ? p_.tokens : 1;
  }
  [[nodiscard]] TEGULA_DEVICE int teams() const { return threads >> team_bits_; }
  [[nodiscard]] TEGULA_DEVICE int own_channel(int i) const {
    return (tile::thread_index() >> team_bits_) + i * teams();
  }
  [[nodiscard]] TEGULA_DEVICE int first_column() const {
    return (tile::thread_index() & ((1 << team_bits_) - 1)) * width;
  }

  // The first blocks may start while the kernel before them drains. The slot may be stale then, which does no harm to a
  // hint.
  TEGULA_DEVICE void prefetch_state(Place place) const {
    const int slot = p_.pool.slot_of(place.row);
    if (slot == no_slot) return;
    constexpr int size = sizeof(Raw) / width;
    const int64_t offset = p_.pool.states.offset(slot, place.head, place.first_channel);
    tile::prefetch_bytes(p_.pool.states.template at<std::byte>() + offset * size, place.channels * p_.state * size);
  }

  [[nodiscard]] TEGULA_DEVICE Place find_place() const {
    const auto [row_head, part] = channel_blocks_.divide(tile::block_index());
    const auto [row, head] = heads_.divide(row_head);
    const int first_channel = part * teams() * depth;
    return {.row = row,
            .head = head,
            .group = group_heads_.quotient(head),
            .first_channel = first_channel,
            .channels = std::min(teams() * depth, p_.head_dim - first_channel)};
  }

  // Visits this thread's pieces, from the one at `offset` on. `prepare(column)` comes before those of each column.
  template <class Prepare, class Visit>
  TEGULA_DEVICE void for_each_own(Place place, int64_t offset, Prepare prepare, Visit visit) const {
    const int team_columns = width << team_bits_;
    int held = tile::thread_index();
    TEGULA_NO_UNROLL
    for (int column = first_column(); column < p_.state; column += team_columns) {
      prepare(column);
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i, held += threads) {
        if (own_channel(i) < place.channels) visit(Piece{i, column, held, offset + i * channel_spacing_});
      }
      offset += team_columns * Access::stride(p_.pool.states);
    }
  }

  // Puts a token's inputs in shared memory. Thread c looks after channel c; the last threads take B and C.
  [[nodiscard]] TEGULA_DEVICE Output stage(Place place, int token) const {
    Output output;
    if (tile::thread_index() < place.channels) {
      const int channel = place.first_channel + tile::thread_index();
      const Fetch x(p_.x, place.row, token, place.head, channel);
      const Fetch dt(p_.dt, place.row, token, place.head, channel);
      const Fetch A(p_.A, place.head, channel);
      Fetch bias;
      Fetch D;
      Fetch z;
      if (p_.dt_bias) bias = Fetch(p_.dt_bias, place.head, channel);
      if (p_.D) D = Fetch(p_.D, place.head, channel);
      if (p_.z) z = Fetch(p_.z, place.row, token, place.head, channel);
      const float step = p_.step_rule(dt.value() + bias.value());
      const Update update{.decay = decay_of(log2_decay(step, A.value())), .step = step, .input = step * x.value()};
      shared<Update>(updates_at_).store(tile::thread_index(), update);
      if (p_.D) output.skip = D.value() * x.value();
      if (p_.z) output.gate = silu(z.value());
    }
    constexpr int stagers = threads / 2;
    if (tile::thread_index() < threads - stagers) return output;
    TEGULA_NO_UNROLL
    for (int column = 2 * (threads - 1 - tile::thread_index()); column < p_.state; column += 2 * stagers) {
      const int next = std::min(column + 1, p_.state - 1);
      const Fetch B[] = {Fetch(p_.B, place.row, token, place.group, column),
                         Fetch(p_.B, place.row, token, place.group, next)};
      const Fetch C[] = {Fetch(p_.C, place.row, token, place.group, column),
                         Fetch(p_.C, place.row, token, place.group, next)};
      using Pair = tile::Vector<float, 2>;
      tile::store_shared(shared<float>(B_at_).at(column), Pair{B[0].value(), B[1].value()});
      tile::store_shared(shared<float>(C_at_).at(column), Pair{C[0].value(), C[1].value()});
    }
    return output;
  }

  TEGULA_DEVICE static Values read(tile::Shared address) {
    Values values{};
    for_each_run<width>(values, [&]<class Run>(Run& run, int i) { run = tile::load_shared<Run>(address + 16 * i); });
    return values;
  }

  // Takes this thread's pieces through a token, and leaves each channel's S @ C in shared memory.
  TEGULA_DEVICE void advance(Place place, int token, bool writes, int64_t target) const {
    Update updates[depth];
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i)
      updates[i] = shared<Update>(updates_at_).load(std::min(own_channel(i), place.channels - 1));
    float sums[depth] = {};
    Values B;
    Values C;
    const auto prepare = [&](int column) {
      B = read(shared<float>(B_at_).at(column));
      C = read(shared<float>(C_at_).at(column));
    };
    for_each_own(place, target, prepare, [&](Piece piece) {
      const auto [i, column, held, offset] = piece;
      const tile::Shared carried = shared<Values>(carried_at_).at(held);
      Values state =
          token == 0 || sizeof(Raw) == sizeof(Values) ? Access::widen(shared<Raw>(0).load(held)) : read(carried);
      Values rates{};
      if constexpr (by_element) rates = Access::rates(p_.A, place.head, place.first_channel + own_channel(i), column);
      TEGULA_UNROLL
      for (int k = 0; k < width; ++k) {
        const Decay<float> decay = by_element ? decay_of(updates[i].step * log2_e * rates[k]) : updates[i].decay;
        state[k] = decay.apply(state[k], updates[i].input * B[k]);
        sums[i] += state[k] * C[k];
      }
      if (writes) Access::store(p_.pool.states, offset, state);
      if (token + 1 == tokens()) return;
      for_each_run<width>(state, [&](auto run, int index) { tile::store_shared(carried + 16 * index, run); });
    });

    TEGULA_NO_UNROLL
    for (int distance = 1; distance < 1 << team_bits_; distance *= 2) {
      TEGULA_UNROLL
      for (float& sum : sums) sum += tile::shuffle_xor(sum, distance);
    }
    if (first_column() != 0) return;
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) shared<float>(sums_at_).store(own_channel(i), sums[i]);
  }

  TEGULA_DEVICE void write_output(Place place, int token, float value) const {
    const int channel = tile::thread_index();
    if (channel < place.channels) p_.out.store(value, place.row, token, place.head, place.first_channel + channel);
  }

  StepProblem p_;
  Divider heads_;
  Divider group_heads_;
  Divider channel_blocks_;
  int team_bits_;
  int64_t channel_spacing_;  ///< In the pool, from one of a lane's channels to the next.
  int early_blocks_;

  // Shared memory starts with the state as it was loaded.
  int carried_at_;
  int B_at_;
  int C_at_;
  int updates_at_;
  int sums_at_;
  int shared_bytes_;
};

void run(const StepProblem& p, const Resources& resources) {
  with_float_type(p.pool.states.dtype, [&]<class T>() {
    using Access = Vectors<T>;
    constexpr int most_vector_state = 1024;  // Shared memory must hold eight channels.
    const bool takes_vectors =
        p.state <= most_vector_state && Access::fits(p.pool.states, p.state) && Access::fits(p.A);
    if (!takes_vectors || (p.decays_by_element() && p.tokens > 1)) {
      Step<Elements, Form::any>(p, resources.device).launch(resources.stream);
    } else if (p.decays_by_element()) {
      Step<Access, Form::one_token_by_element>(p, resources.device).launch(resources.stream);
    } else if (p.tokens > 1) {
      Step<Access, Form::several_tokens>(p, resources.device).launch(resources.stream);
    } else {
      Step<Access, Form::one_token>(p, resources.device).launch(resources.stream);
    }
  });
}

}  // namespace
}  // namespace step

const Kernel<StepProblem> step_gpu{.name = "general", .device = DeviceKind::gpu, .run = step::run};

}  // namespace tegula::ssd
