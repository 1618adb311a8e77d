// A block of the portable kernel attends to one piece: it runs through the keys, and writes the rows.
#pragma once

#include "mla/gpu_slices.h"
#include "mla/gpu_strip.h"

namespace tegula::mla::gpu {

/// What the host decides for a launch.
template <int Rows, Reading How>
struct Job {
  Split split;
  Layout<Rows, How> layout;
  Slicing slicing;
  int windows;  ///< That a row's columns fill.
  bool cuts;    ///< Whether a row's keys may be cut among blocks. If not, a piece's one tile stands for them all.
};

/// Products are in T. Where values are wider than a window, general reading makes a pass over the keys for each.
///
/// Direct reading is bound by the latency of a step, so there the values lag one step behind: a step's weights are
/// worked out beside the next one's scores, and multiplied while the warps add those up.
template <class T, int Rows, Reading How>
class Attention {
  using Memory = Layout<Rows, How>;
  static constexpr int strip_count = Rows / strip_rows;
  static constexpr bool general = How == Reading::general;
  static constexpr bool direct = How == Reading::direct;
  static constexpr int stages = Memory::stages;
  static constexpr float slack = 6;
  using Weights = typename Strip<T>::Block[strip_count];

 public:
  TEGULA_DEVICE Attention(const Job<Rows, How>& job, int pass)
      : job_(job), problem_(job.split.problem), warp_(warp_index()), pass_(pass) {}

  TEGULA_DEVICE void run() {
    const int steps = start();
    Scores scores[strip_count];
    Weights weights;
    for_each_strip([&](int i) { fill(scores[i], -infinity); });
    TEGULA_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      if (step % batch_steps == batch_steps - stages) look_up(step / batch_steps + 1);
      if constexpr (direct) weigh(weights, scores);
      for_each_strip([&](int i) { fill(scores[i], 0.0F); });
      const auto keys = score_keys(scores, step, steps);

      const auto* address = load_shared<std::byte*>(Memory::address(step * step_keys + lane_index() % step_keys));
      const auto absent = static_cast<uint32_t>(ballot(address == nullptr));
      add_shares(scores, step);
      if constexpr (direct) {
        add_values(strips_, weights, RawSlice{stage_of(larger(step - 1, 0))});
        sync_warp();
        start_copies(step + 2, steps);
      }

      if (absent != 0 || step >= unmasked_steps_) mask_strips(scores, step, absent);
      make_room(strips_, scores, problem_.max_scores ? 0 : slack);
      if constexpr (!direct) {
        weigh(weights, scores);
        add_values(strips_, weights, keys);
        sync_warp();
      }
    }
    if constexpr (direct) {
      wait_copies();
      weigh(weights, scores);
      if (steps > 0) add_values(strips_, weights, RawSlice{stage_of(steps - 1)});
    }
    finish();
  }

 private:
  template <class Visit>
  TEGULA_DEVICE static void for_each_strip(Visit visit) {
    TEGULA_UNROLL
    for (int strip = 0; strip < strip_count; ++strip) visit(strip);
  }

  [[nodiscard]] TEGULA_DEVICE Memory layout() const { return Memory::of(How != Reading::staged || job_.layout.raw()); }

  [[nodiscard]] TEGULA_DEVICE Slicing slicing() const {
    return direct ? Slicing::of<cache::E4m3>(problem_) : job_.slicing;
  }

  [[nodiscard]] TEGULA_DEVICE Shared stage_of(unsigned step) const {
    return layout().stage(warp_, static_cast<int>(step % stages));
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
    const int steps = ceil_div(larger(end_key(own) - first_key, 0), step_keys);
    unmasked_steps_ = (problem_.unmasked_keys(own.request) - first_key) / step_keys;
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
      start_copies(0, steps);
      for_each_strip([&](int i) {
        queries[i].store(spare(), problem_, direct);
        strips_[i].take_queries(spare());
      });
      if constexpr (direct) start_copies(1, steps);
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
    if (warps * warp_size > batch_keys && thread_index() >= batch_keys) return;
    const Piece own = piece();
    const int key = batch * batch_keys + thread_index();
    const Slot slot = problem_.slot_from(entry_, own.request, own.first_tile * tile_keys + key);
    store_shared(Memory::address(key),
                 address_of(problem_, direct ? CacheFormat::e4m3 : problem_.format, slot, own.kv_head));
    entry_ = load_entry(own, batch + 1);
  }

  /// Past the last step, direct reading copies zeros: a branch would keep the copies from overlapping with products.
  TEGULA_DEVICE void start_copies(int step, int steps) const {
    const Shared target = stage_of(step);
    const Shared keys = Memory::address(step * step_keys);
    const bool wanted = direct || step < steps;
    if (wanted && layout().raw()) copy_keys(RawSlice{target}, keys, slicing(), warp_);
    if (wanted && !layout().raw()) copy_keys(Slice<T>{target}, keys, problem_, warp_);
    commit_copies();
  }

  TEGULA_DEVICE void weigh(Weights& weights, Scores (&scores)[strip_count]) {
    for_each_strip([&](int i) { weights[i] = strips_[i].weigh(scores[i]); });
  }

  /// Adds the warp's share of a step's scores, and returns its keys.
  TEGULA_DEVICE RawSlice score_keys(Scores (&scores)[strip_count], int step, int /*steps*/) const
    requires direct
  {
    wait_copies<1>();
    sync_warp();
    const RawSlice keys{stage_of(step)};
    add_scores(scores, strips_, keys, spare());
    return keys;
  }

  /// This one first refills the stage of the step before.
  TEGULA_DEVICE Slice<T> score_keys(Scores (&scores)[strip_count], int step, int steps) const
    requires(How == Reading::staged)
  {
    start_copies(step + 1, steps);
    wait_copies<1>();
    sync_warp();
    if (layout().raw()) {
      convert_keys(spare(), RawSlice{stage_of(step)}, problem_.format, warp_);
      sync_warp();
    }
    const Slice<T> keys{layout().stage(warp_, layout().raw() ? stages : step & 1)};
    add_scores(scores, strips_, keys);
    return keys;
  }

  /// This one goes through all windows, and ends on the pass's own.
  TEGULA_DEVICE Slice<T> score_keys(Scores (&scores)[strip_count], int step, int /*steps*/)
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

  /// The step's one meeting. Warps add in pairs, and then the pairs, so that all get the same bits.
  TEGULA_DEVICE void add_shares(Scores (&scores)[strip_count], int step) const {
    for_each_strip([&](int i) { stash(Memory::scores(step, i, warp_), scores[i]); });
    sync_block();
    for_each_strip([&](int i) {
      Scores others[warps - 1];
      TEGULA_UNROLL
      for (int other = 1; other < warps; ++other) unstash(others[other - 1], Memory::scores(step, i, warp_ ^ other));
      for_each(scores[i], [&](Row row, Column key, float& score) {
        score = (score + others[0](row, key) + (others[1](row, key) + others[2](row, key))) * scale_;
      });
    });
  }

  TEGULA_DEVICE void mask_strips(Scores (&scores)[strip_count], int step, uint32_t absent) const {
    const Piece own = piece();
    const int first_key = own.first_tile * tile_keys + step * step_keys;
    for_each_strip([&](int i) { mask(scores[i], problem_, own, i * strip_rows, first_key, absent); });
  }

  /// What the warps tell the thread that ends a row, and what it tells them.
  struct Endings {
    SharedArray<Vector<float, warps>> peaks{Memory::scratch()};
    SharedArray<Softmax> softmaxes{peaks.at(Rows)};
    SharedArray<bf16*> targets{softmaxes.at(Rows)};
    SharedArray<float> factors{targets.at(Rows)};
  };

  TEGULA_DEVICE void finish() {
    const Piece own = piece();
    const Endings endings;
    sync_block();  // The scores have been read.
    for_each_strip([&](int i) { report(strips_[i], endings, i * strip_rows, own); });
    sync_block();
    if (thread_index() < own.rows) end_row(endings, thread_index(), own);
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

  TEGULA_DEVICE void report(Strip<T>& strip, const Endings& endings, int top, const Piece& own) const {
    RowValues peaks;
    RowValues totals;
    fill(peaks, 1e-30F);
    if (!own.is_whole()) {
      strip.for_each_sum([&](Row row, float sum) { peaks[row] = fmaxf(peaks[row], fabsf(sum)); });
      reduce_copies(peaks, Max{});
    }
    for_each(totals,
             [&](Row row, float& total) { total = own.request.broken ? not_a_number : strip.softmax[row.slot].sum; });
    reduce_copies(totals, Sum{});
    if (!holds_first_copy(totals)) return;
    for_each(totals, [&](Row row, float total) {
      store_shared(endings.peaks.at(top + row) + warp_ * int{sizeof(float)}, peaks[row]);
      if (warp_ == 0) endings.softmaxes.store(top + row, {strip.softmax[row.slot].base, total});
    });
  }

  TEGULA_DEVICE void end_row(const Endings& endings, int row, const Piece& own) const {
    const Partials& partials = job_.split.partials;
    const Place place = job_.split.place(own, row);
    const int slot = job_.cuts ? job_.split.link_row(own, row, place) : -1;
    const Softmax softmax = endings.softmaxes.load(row);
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
  float scale_ = 0;
  int unmasked_steps_ = 0;
  int entry_ = no_page;
};

}  // namespace tegula::mla::gpu
