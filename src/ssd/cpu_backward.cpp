// The scan's backward pass on a CPU: who does what. Rows are cut into cells of 64 tokens, and the cells of all rows
// into rounds. A first pass leaves a checkpoint of the state at the start of each round. Then each round, from the
// last:
//
//   1. carries states forward, and their gradients backward, to the edges of its cells: a task for a few heads;
//   2. finds each cell's gradients: a task for a cell and a group, so sums over heads need no memory and have one
//      order.
//
// The length of a round changes no arithmetic, so results do not depend on the thread count.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/kernel.h"
#include "ssd/cpu_gradients.h"
#include "ssd/split.h"

namespace tegula::ssd::inline TEGULA_CPU_LEVEL {
namespace {

struct Rounds {
  int threads = thread_count();
  int row_cells;
  int64_t cells;
  int64_t size;  ///< In cells. Checkpoints and edges then take about the same memory, and the least together.
  int64_t count;

  explicit Rounds(const Problem& p)
      : row_cells(std::max(1, ceil_div(p.length, chunk_tokens))),
        cells(int64_t{p.batch} * row_cells),
        size(std::min(cells,
                      round_up(static_cast<int64_t>(std::sqrt(cells / 2)) + 1, threads / std::gcd(threads, p.groups)))),
        count(ceil_div(cells, size)) {}
};

template <class Word>
class Backward {
 public:
  static DType operand_type(const Problem& problem) { return ssd::operand_type(problem); }

  Backward(const BackwardProblem& p, Arena& arena)
      : p_(p),
        rounds_(p),
        group_heads_(p.heads / p.groups),
        block_heads_(std::clamp(p.heads / rounds_.threads / 2, 1, std::min(group_heads_, 4))),
        head_sums_(ParameterSums::size(p)),
        checkpoints_(arena, p.state, p.head_dim, rounds_.count * p.heads),
        states_(arena, p.state, p.head_dim, (rounds_.size - 1) * p.heads),
        dstates_(arena, p.state, p.head_dim, (rounds_.size + 1) * p.heads),
        sums_(arena.take<float>(rounds_.size * p.heads * head_sums_)),
        totals_(arena.take<double>(size_t{1} * p.heads * head_sums_)) {
    workers_.reserve(rounds_.threads);
    for (int thread = 0; thread < rounds_.threads; ++thread) workers_.emplace_back(arena, p);
  }

  void run() {
    cpu::expect_writes(checkpoints_.data, reinterpret_cast<std::byte*>(sums_) - checkpoints_.bytes().data());
    for (const View<4>& view : {p_.dx, p_.dz}) cpu::expect_writes(view, {p_.batch, p_.length, p_.heads, p_.head_dim});
    const int64_t last_round = (rounds_.count - 1) * rounds_.size;
    for_each_block(1, last_round, [&](Worker& worker, Heads heads, int /*pass*/) {
      for (int64_t cell = 0; cell < last_round; ++cell) {
        const Matrix<float> next = state(round_up(cell + 1, rounds_.size));
        carry(worker, Direction::forward, cell, heads, next, cell % rounds_.size == 0 ? state(cell) : next);
      }
    });
    std::fill_n(totals_, size_t{1} * p_.heads * head_sums_, 0);
    for (int64_t first = last_round; first >= 0; first -= rounds_.size) {
      run_round(first, std::min(first + rounds_.size, rounds_.cells));
    }
    write_parameters();
  }

 private:
  struct Worker {
    Carrier<Word> carrier;
    Gradients<Word> gradients;
    StateMover mover;
    Matrix<float> loaded;  ///< Two: a state and a gradient, from their pools.

    Worker(Arena& arena, const BackwardProblem& p)
        : carrier(arena, p), gradients(arena, p), mover(arena, p), loaded(arena, p.state, p.head_dim, 2) {}
  };

  /// Of one group.
  struct Heads {
    int first;
    int end;
  };

  // The first head's state at the start of a cell, and its gradient at the end. They mean something only if a
  // sequence crosses that edge.
  [[nodiscard]] Matrix<float> state(int64_t cell) const {
    const int64_t place = cell % rounds_.size;
    return place == 0 ? checkpoints_.copy(cell / rounds_.size * p_.heads) : states_.copy((place - 1) * p_.heads);
  }
  [[nodiscard]] Matrix<float> dstate(int64_t cell) const { return dstates_.copy(cell % (rounds_.size + 1) * p_.heads); }

  [[nodiscard]] int row_of(int64_t cell) const { return static_cast<int>(cell / rounds_.row_cells); }

  [[nodiscard]] Runs<> runs_of(int64_t cell) const {
    const int first = static_cast<int>(cell % rounds_.row_cells) * chunk_tokens;
    return {p_, row_of(cell), first, std::min(first + chunk_tokens, p_.length)};
  }

  // Of one product with the state, over some cells.
  [[nodiscard]] double nanoseconds(int64_t cells) const {
    return 0.01 * static_cast<double>(cells) * std::min(p_.length + 16, chunk_tokens) * p_.heads * (p_.head_dim + 16) *
           (p_.state + 16);
  }

  template <class Visit>
  void for_each_block(int passes, int64_t cells, Visit visit) {
    const int blocks = ceil_div(group_heads_, block_heads_);
    cpu::for_each_task(
        int64_t{passes} * p_.groups * blocks, passes * nanoseconds(cells), [&](int64_t task, int thread) {
          const int start = static_cast<int>(task / passes / blocks) * group_heads_;
          const int first = start + static_cast<int>(task / passes % blocks) * block_heads_;
          visit(workers_[thread], Heads{first, std::min(first + block_heads_, start + group_heads_)}, task % passes);
        });
  }

  void run_round(int64_t first, int64_t end) {
    for_each_block(2, end - first, [&](Worker& worker, Heads heads, int pass) {
      for (int64_t cell = first; pass == 0 && cell + 1 < end; ++cell) {
        carry(worker, Direction::forward, cell, heads, state(cell + 1), state(cell));
      }
      for (int64_t cell = end - 1; pass == 1 && cell >= std::max<int64_t>(first, 1); --cell) {
        carry(worker, Direction::backward, cell, heads, dstate(cell - 1), dstate(cell));
      }
    });

    const int64_t cell_sums = int64_t{p_.heads} * head_sums_;
    std::fill_n(sums_, (end - first) * cell_sums, 0);
    cpu::for_each_task((end - first) * p_.groups, 4 * nanoseconds(end - first), [&](int64_t task, int thread) {
      const int64_t place = task / p_.groups;
      for (Runs<> runs = runs_of(first + place); !runs.done();) {
        differentiate(workers_[thread], first + place, runs.next(), task % p_.groups, sums_ + place * cell_sums);
      }
    });
    for (int64_t place = end - first - 1; place >= 0; --place) {
      for (int64_t i = 0; i < cell_sums; ++i) totals_[i] += sums_[place * cell_sums + i];
    }
  }

  // Only a cell's last run reaches its end, and only the first its start.
  void carry(Worker& worker, Direction direction, int64_t cell, Heads heads, Matrix<float> to,
             Matrix<float> from) const {
    const bool forward = direction == Direction::forward;
    Runs<> runs = runs_of(cell);
    Run run = runs.next();
    while (forward && !runs.done()) run = runs.next();
    if (forward ? !run.outlasts : run.opens) return;

    const int row = row_of(cell);
    worker.carrier.start(direction, {row, run.begin, run.end - run.begin}, heads.first / group_heads_);
    for (int head = heads.first; head < heads.end; ++head) {
      const Track track{row, head, 0, p_.head_dim};
      const Matrix<float> source = forward ? start_of(worker, run, track, from) : end_of(worker, run, track, from);
      worker.carrier.carry(to.copy(head), source, track);
    }
  }

  // A run's state at its start, and the gradient at its end, given those at the edges of its cell.
  Matrix<float> start_of(const Worker& worker, const Run& run, const Track& track, Matrix<float> edge) const {
    if (!run.opens) return edge.copy(track.head);
    worker.mover.load(worker.loaded, p_.initial.states, run.initial_slot, track);
    return worker.loaded;
  }
  Matrix<float> end_of(const Worker& worker, const Run& run, const Track& track, Matrix<float> edge) const {
    if (run.outlasts) return edge.copy(track.head);
    worker.mover.load(worker.loaded.copy(1), p_.final.states, run.final_slot, track);
    return worker.loaded.copy(1);
  }

  void differentiate(Worker& worker, int64_t cell, const Run& run, int group, float* sums) const {
    const Tokens tokens{row_of(cell), run.begin, run.end - run.begin};
    const bool writes_initial = p_.dinitial && run.initial_slot != no_slot;
    if (tokens.count > 0) worker.gradients.start(tokens, group);
    if (writes_initial) worker.carrier.start(Direction::backward, tokens, group);
    for (int head = group * group_heads_, end = head + group_heads_; head < end; ++head) {
      const Track track{tokens.row, head, 0, p_.head_dim};
      const Matrix<float> gradient = end_of(worker, run, track, dstate(cell));
      if (tokens.count > 0) {
        prefetch(worker.gradients.prefetcher(), cell, tokens, track, head + 1 < end);
        worker.gradients.add_head(track, start_of(worker, run, track, state(cell)), gradient,
                                  sums + int64_t{head} * head_sums_);
      }
      if (writes_initial) {
        worker.carrier.carry(worker.loaded, gradient, track);
        worker.mover.store(p_.dinitial, run.initial_slot, track, worker.loaded);
      }
    }
    if (tokens.count > 0) worker.gradients.finish(group);
  }

  // What this head writes, then what the next one reads.
  void prefetch(cpu::Prefetcher& prefetcher, int64_t cell, const Tokens& tokens, Track track, bool has_next) const {
    prefetcher.clear();
    prefetcher.add(tokens.of(p_.dx, track));
    if (!has_next) return;
    ++track.head;
    for (const View<4>* input : {&p_.x, &p_.out, &p_.z}) {
      if (*input) prefetcher.add(tokens.of(*input, track));
    }
    prefetcher.add(state(cell).copy(track.head).bytes());
    prefetcher.add(dstate(cell).copy(track.head).bytes());
  }

  void write_parameters() const {
    for (int head = 0; head < p_.heads; ++head) {
      const double* totals = totals_ + int64_t{head} * head_sums_;
      p_.dA.store(static_cast<float>(totals[0]), head);
      if (p_.ddt_bias) p_.ddt_bias.store(static_cast<float>(totals[1]), head);
      for (int i = ParameterSums::first_D; i < head_sums_; ++i) {
        p_.dD.store(static_cast<float>(totals[i]), head, i - ParameterSums::first_D);
      }
    }
  }

  const BackwardProblem& p_;
  Rounds rounds_;
  int group_heads_;
  int block_heads_;
  int head_sums_;
  Matrix<float> checkpoints_;    ///< [round, head]
  Matrix<float> states_;         ///< [cell of the round but its first, head]
  Matrix<float> dstates_;        ///< [cell, head], as a ring.
  float* sums_;                  ///< [cell of the round, head, sum]
  double* totals_;               ///< [head, sum]
  std::vector<Worker> workers_;  ///< [thread]
};

}  // namespace
}  // namespace tegula::ssd::inline TEGULA_CPU_LEVEL

template <>
const tegula::Kernel<tegula::ssd::BackwardProblem>*
tegula::cpu::kernel<tegula::ssd::BackwardProblem, tegula::cpu::level>() {
  return &kernel_of<ssd::Backward, ssd::BackwardProblem>;
}
