// A block of the portable kernel attends to one piece: it runs through the keys, and writes the rows.
#pragma once

#include "mla/gpu_direct.h"
#include "mla/gpu_slices.h"
#include "mla/gpu_softmax.h"
#include "mla/gpu_strip.h"

namespace tegula::mla::gpu {

/// What the host decides for a launch.
template <int Rows, Reading How>
struct Job {
  Split split;
  Layout<Rows, How> layout;
  Slicing slicing;
  int windows;  ///< That a row's columns fill.
  float slack;  ///< Of the softmax's base.
  bool cuts;    ///< Whether a row's keys may be cut among blocks. If not, a piece's one tile stands for them all.
};

/// Products are in T. Where values are wider than a window, general reading makes a pass over the keys for each.
///
/// Direct reading is bound by its instructions, so there the values lag one step behind: the block meets once a step,
/// and multiplies the last step's values beside this one's softmax.
template <class T, int Rows, Reading How>
class Attention {
  using Memory = Layout<Rows, How>;
  static constexpr int strip_count = Rows / strip_rows;
  static constexpr bool general = How == Reading::general;
  static constexpr bool direct = How == Reading::direct;
  struct Nothing {};
  using OwnRow = RowSoftmax<T, Rows>;

 public:
  TEGULA_DEVICE Attention(const Job<Rows, How>& job, int pass)
      : job_(job),
        problem_(job.split.problem),
        warp_(warp_index()),
        pass_(pass),
        row_(Memory::exchange(), warp_),
        direct_(direct_keys()) {}

  TEGULA_DEVICE void run() {
    const int steps = start();
    const int stages = layout().stages;
    int turn = 0;  // Exchanges and stages are named by their offsets.
    int stage = 0;
    int previous = 0;
    int free = (stages - 1) * layout().stage_bytes;
    TEGULA_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      if constexpr (How == Reading::staged) start_copies(free, step + stages - 1, steps);
      if constexpr (!general) wait_for_keys();
      Scores own_share[strip_count] = {};
      const auto keys = score_keys(own_share, stage, step);
      if constexpr (direct) row_.weigh(other(turn));
      row_.store_share(turn, own_share);
      const auto lagging = values_of(previous);
      sync_block();

      const auto* address = load_shared<std::byte*>(Memory::address(step * step_keys) + lane_key_);
      if constexpr (direct) add_weighted(other(turn), lagging);
      row_.add_shares(turn, scale_);
      if constexpr (direct) start_copies(free, step + stages - 1, steps);
      settle_step(step, address == nullptr);
      if constexpr (!direct) catch_up(turn, keys);

      turn = other(turn);
      previous = free = stage;
      stage += layout().stage_bytes;
      if (stage == stages * layout().stage_bytes) stage = 0;
    }
    allow_next_grid();
    if constexpr (direct) {
      wait_copies();
      if (steps > 0) catch_up(other(turn), values_of(previous));
    }
    finish();
  }

 private:
  template <class Visit>
  TEGULA_DEVICE static void for_each_strip(Visit visit) {
    TEGULA_UNROLL
    for (int strip = 0; strip < strip_count; ++strip) visit(strip);
  }

  [[nodiscard]] TEGULA_DEVICE Memory layout() const {
    return How == Reading::staged ? job_.layout : Memory{RawSlice::bytes, job_.layout.stages};
  }

  [[nodiscard]] TEGULA_DEVICE Slicing slicing() const {
    return direct ? Slicing::of<cache::E4m3>(problem_) : job_.slicing;
  }

  [[nodiscard]] TEGULA_DEVICE Shared stage_at(int offset) const { return layout().stage(warp_, 0) + offset; }

  TEGULA_DEVICE static int other(int turn) { return Exchange<Rows>::bytes - turn; }

  [[nodiscard]] TEGULA_DEVICE auto direct_keys() const {
    if constexpr (direct) {
      return DirectKeys<strip_count>({stage_at(0)}, spare(), problem_, warp_);
    } else {
      return Nothing{};
    }
  }

  TEGULA_DEVICE static Piece piece() { return load_record<Piece>(Memory::piece()); }

  [[nodiscard]] TEGULA_DEVICE Slice<T> spare() const { return {layout().spare(warp_)}; }

  TEGULA_DEVICE static int end_key(const Piece& piece) {
    return piece.ends != 0 ? piece.request.length : (piece.first_tile + piece.tiles) * tile_keys;
  }

  /// Loads the queries, starts the first copies, and returns the number of steps.
  TEGULA_DEVICE int start() {
    const Piece own = piece();
    const int first_key = own.first_tile * tile_keys;
    // All lanes agree already. This tells the compiler, which then counts in the warp's shared registers.
    const int steps = shuffle(ceil_div(larger(end_key(own) - first_key, 0), step_keys), 0);
    unmasked_steps_ = shuffle((problem_.unmasked_keys(own.request) - first_key) / step_keys, 0);
    entry_ = load_entry(own, 0);

    QueryRuns<T> queries[strip_count];
    if constexpr (!general) {
      for_each_strip([&](int i) {
        const int row = i * strip_rows + lane_index() % strip_rows;
        queries[i].load(query_row(job_.split, own, row), problem_, slicing(), warp_);
      });
    }
    scale_ = problem_.score_scale();
    look_up(0);
    sync_block();
    if constexpr (!general) {
      start_copies(0, 0, steps);
      for_each_strip([&](int i) {
        queries[i].store(spare(), problem_, direct);
        strips_[i].take_queries(spare());
      });
      if constexpr (direct) direct_.park_queries(strips_);
      TEGULA_NO_UNROLL
      for (int step = 1; step < layout().stages - 1; ++step) start_copies(step * layout().stage_bytes, step, steps);
    }
    if (OwnRow::leads() && OwnRow::row() < own.rows) {
      const Place place = job_.split.place(own, OwnRow::row());
      Memory::destinations().store(OwnRow::row(),
                                   {place, job_.cuts ? job_.split.link_row(own, OwnRow::row(), place) : -1});
    }
    for_each_strip([&](int i) { strips_[i].clear(); });
    return steps;
  }

  /// A thread for each key of a batch loads its entry of the page table, or its index.
  [[nodiscard]] TEGULA_DEVICE int load_entry(const Piece& own, int batch) const {
    const int key = own.first_tile * tile_keys + batch * batch_keys + thread_index();
    return thread_index() < batch_keys && key < end_key(own) ? problem_.load_entry(own.request, key) : no_page;
  }

  /// Turns the entries of a batch into addresses, which the next meeting publishes, and loads those of the next batch.
  TEGULA_DEVICE void look_up(int batch) {
    if (block_threads > batch_keys && thread_index() >= batch_keys) return;
    const Piece own = piece();
    const int key = batch * batch_keys + thread_index();
    const Slot slot = problem_.slot_from(entry_, own.request, own.first_tile * tile_keys + key);
    store_shared(Memory::address(key),
                 address_of(problem_, direct ? CacheFormat::e4m3 : problem_.format, slot, own.kv_head));
    entry_ = load_entry(own, batch + 1);
  }

  /// Past the last step, direct reading copies zeros: a branch would keep the copies from overlapping with products.
  TEGULA_DEVICE void start_copies(int stage, int step, int steps) const {
    const Shared keys = Memory::address(step * step_keys);
    if constexpr (direct) {
      direct_.copy(stage, keys);
    } else if (step < steps) {
      if (layout().raw()) copy_keys(RawSlice{stage_at(stage)}, keys, job_.slicing, warp_);
      if (!layout().raw()) copy_keys(Slice<T>{stage_at(stage)}, keys, problem_, warp_);
    }
    commit_copies();
  }

  TEGULA_DEVICE void wait_for_keys() const {
    if (layout().stages == Memory::fewest_stages) wait_copies<1>();
    wait_copies<1 + Memory::most_stages - Memory::fewest_stages>();
    sync_warp();
  }

  /// Adds the warp's share of a step's scores, and returns its keys if they are to be read again.
  TEGULA_DEVICE Nothing score_keys(Scores (&scores)[strip_count], int stage, int /*step*/) const
    requires direct
  {
    direct_.add_scores(scores, strips_, stage);
    return {};
  }

  TEGULA_DEVICE Slice<T> score_keys(Scores (&scores)[strip_count], int stage, int /*step*/) const
    requires(How == Reading::staged)
  {
    if (layout().raw()) {
      convert_keys(spare(), RawSlice{stage_at(stage)}, problem_.format, warp_);
      sync_warp();
    }
    const Slice<T> keys{layout().raw() ? spare().base : stage_at(stage)};
    add_scores(scores, strips_, keys);
    return keys;
  }

  /// This one goes through all windows, and ends on the pass's own.
  TEGULA_DEVICE Slice<T> score_keys(Scores (&scores)[strip_count], int /*stage*/, int step)
    requires general
  {
    const int row = lane_index() % step_keys;
    TEGULA_NO_UNROLL
    for (int turn = 1;; ++turn) {
      const int slice_number = (pass_ + turn) % job_.windows * warps + warp_;
      if (step == 0 || job_.windows > 1) {
        fill_queries(spare(), query_row(job_.split, piece(), row), problem_, slice_number);
        strips_[0].take_queries(spare());
      }
      fill_keys(spare(), load_shared<KeyAddress>(Memory::address(step * step_keys + row)), problem_, slice_number);
      sync_warp();
      add_scores(scores, strips_, spare());
      if (turn == job_.windows) return spare();
      sync_warp();
    }
  }

  /// What few steps need, behind one branch: masks, a higher base, and the next batch's addresses. `is_absent` is
  /// about the lane's key.
  TEGULA_DEVICE void settle_step(int step, bool is_absent) {
    const bool needs_room = row_.needs_room(job_.slack);
    const bool looks_up = step % batch_steps == batch_steps - layout().stages;
    if (ballot(is_absent || needs_room) == 0 && step < unmasked_steps_ && !looks_up) [[likely]]
      return;
    const auto absent = static_cast<uint32_t>(ballot(is_absent));
    if (absent != 0 || step >= unmasked_steps_) {
      const Piece own = piece();
      row_.mask(problem_, own, own.first_tile * tile_keys + step * step_keys, absent);
    }
    row_.make_room(job_.slack);
    if (looks_up) look_up(step / batch_steps + 1);
  }

  /// Direct reading loads a step's values ahead of its weights.
  [[nodiscard]] TEGULA_DEVICE auto values_of(int stage) const {
    if constexpr (direct) {
      return direct_.load_values(stage);
    } else {
      return Nothing{};
    }
  }

  template <class Values>
  TEGULA_DEVICE void add_weighted(int turn, const Values& values) {
    typename Strip<T>::Block weights[strip_count];
    row_.load_weights(turn, weights);
    row_.rescale(turn, strips_);
    add_values(strips_, weights, values);
    sync_warp();
  }

  /// Works out the weights of the latest scores, and adds their values at once.
  template <class Values>
  TEGULA_DEVICE void catch_up(int turn, const Values& values) {
    row_.weigh(turn);
    sync_block();
    add_weighted(turn, values);
  }

  /// What the warps tell the thread that ends a row, and what it tells them.
  struct Endings {
    SharedArray<Vector<float, warps>> peaks{Memory::scratch()};
    SharedArray<bf16*> targets{peaks.at(Rows)};
    SharedArray<float> factors{targets.at(Rows)};
  };

  TEGULA_DEVICE void finish() {
    const Piece own = piece();
    const Endings endings;
    if (!own.is_whole()) {
      for_each_strip([&](int i) { report_peaks(strips_[i], endings.peaks.from(i * strip_rows)); });
      sync_block();
    }
    Softmax softmax = row_.whole();
    if (own.request.broken) softmax.sum = not_a_number;
    if (OwnRow::leads() && OwnRow::row() < own.rows) end_row(endings, OwnRow::row(), softmax);
    sync_block();
    for_each_strip([&](int i) {
      RowValues factors;
      load(factors, endings.factors.from(i * strip_rows));
      if (own.is_whole() && problem_.out.dtype == DType::bf16) {
        strips_[i].store_sums(Slice<bf16>{spare().base}, factors);
      } else {
        strips_[i].store_sums(Slice<f16>{spare().base}, factors);
      }
      sync_warp();
      write_strip(endings.targets.from(i * strip_rows), own.rows - i * strip_rows);
      sync_warp();
    });
    sync_block();
  }

  TEGULA_DEVICE void report_peaks(Strip<T>& strip, SharedArray<Vector<float, warps>> target) const {
    RowValues peaks;
    fill(peaks, 1e-30F);
    strip.for_each_sum([&](Row row, float sum) { peaks[row] = fmaxf(peaks[row], fabsf(sum)); });
    reduce_copies(peaks, Max{});
    if (!holds_first_copy(peaks)) return;
    for_each(peaks, [&](Row row, float peak) { store_shared(target.at(row) + warp_ * int{sizeof(float)}, peak); });
  }

  TEGULA_DEVICE void end_row(const Endings& endings, int row, const Softmax& softmax) const {
    const Partials& partials = job_.split.partials;
    const auto [place, slot] = Memory::destinations().load(row);
    endings.targets.store(row, slot >= partials.rows ? reinterpret_cast<bf16*>(partials.values(slot))
                                                     : problem_.out.at<bf16>(place.request, place.query, place.head));
    if (slot < 0)
      return endings.factors.store(row, problem_.finish_row(softmax, place.request, place.query, place.head));

    const auto peaks = endings.peaks.load(row);
    const float scale = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])) / Partials::peak;
    store_global(partials.headers + slot, {softmax, {scale, scale}});
    if (partials.tops != nullptr) partials.tops[slot] = softmax.sum == 0 ? -infinity : softmax.base;
    endings.factors.store(row, quick_divide(1, scale));
  }

  /// From the spare slice to the rows' targets.
  TEGULA_DEVICE void write_strip(SharedArray<bf16*> targets, int rows) const {
    using Runs = TileMap<strip_rows, latent_columns, warp_size, 1, Slice<T>::run>;
    Runs::for_each(lane_index(), [&](int row, int column, int /*turn*/) {
      const int first =
          general ? (pass_ * warps + warp_) * latent_columns + column : slicing().value_column(warp_, column);
      if (row >= rows || first >= problem_.value_width) return;
      bf16* target = targets.load(row) + first;
      if constexpr (general) {
        TEGULA_NO_UNROLL
        for (int i = 0; i < smaller(problem_.value_width - first, Slice<T>::run); ++i) {
          store_global(target + i, load_shared<bf16>(spare().latent().at(row, column + i)));
        }
      } else {
        store_global(reinterpret_cast<Packet<16>*>(target), load_sums(row, column));
      }
    });
  }

  [[nodiscard]] TEGULA_DEVICE Packet<16> load_sums(int row, int column) const {
    if constexpr (!direct) return load_shared<Packet<16>>(spare().latent().at(row, column));
    const auto even = load_shared<Packet<8>>(spare().half_run(row, column, 0));
    const auto odd = load_shared<Packet<8>>(spare().half_run(row, column, 1));
    return {permute_bytes(even[0], odd[0], 0x5410), permute_bytes(even[0], odd[0], 0x7632),
            permute_bytes(even[1], odd[1], 0x5410), permute_bytes(even[1], odd[1], 0x7632)};
  }

  const Job<Rows, How>& job_;
  const Problem& problem_;
  int warp_;
  int pass_;
  Strip<T> strips_[strip_count];
  OwnRow row_;
  std::conditional_t<direct, DirectKeys<strip_count>, Nothing> direct_;
  int lane_key_ = kept(lane_index() % step_keys * int{sizeof(KeyAddress)});
  float scale_ = 0;
  int unmasked_steps_ = 0;
  int entry_ = no_page;
};

}  // namespace tegula::mla::gpu
