// The general decode kernel: any widths, strides and alignment, on any GPU. A block takes one query row, its warps
// take turns at the keys, and lanes share the columns. The order of sums is fixed, so it is batch-invariant.
#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/problem.h"

namespace tegula::mla {
namespace {

using namespace tile;

template <class Format>
struct DecodeRow {
  static constexpr int warps = 8;
  static constexpr int threads = warps * warp_size;
  static constexpr int lane_columns = 16;
  static constexpr int pass_columns = lane_columns * warp_size;  ///< Wider values take several passes over the keys.
  static constexpr int shared_bytes = warps * (pass_columns + 2) * sizeof(float);

  Problem problem;

  struct Sums {
    Softmax softmax;
    float values[lane_columns] = {};
  };

  /// The request that a token belongs to. Padding belongs to one without keys.
  [[nodiscard]] TEGULA_DEVICE Request request_of(int token) const {
    if (!problem.ragged()) return problem.request(token / problem.request_queries());
    const QueryRange owned = problem.owned_queries();
    if (token < owned.begin || token >= owned.end) return {};
    int low = 0;
    for (int high = problem.batch; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (problem.query_start(middle) <= token ? low : high) = middle;
    }
    return problem.request(low);
  }

  [[nodiscard]] TEGULA_DEVICE float query_at(int request, int query, int head, int column) const {
    const bool in_latent = column < problem.value_width;
    const View<4>& view = in_latent ? problem.q_latent : problem.q_rope;
    const int own = in_latent ? column : column - problem.value_width;
    return problem.fp8_queries() ? to_float(*view.at<e4m3>(request, query, head, own))
                                 : view.load(request, query, head, own);
  }

  /// Attention over this warp's keys, for the columns of one pass.
  [[nodiscard]] TEGULA_DEVICE Sums attend(const Request& request, int query, int head, int first_column) const {
    const int kv_head = head / problem.group();
    Sums sums;
    if (request.broken) sums.softmax.add(not_a_number);
    for (int key = warp_index(); key < request.length; key += warps) {
      const cache::Row row = problem.row_of<Format>(request, key, kv_head);
      if (!row && !problem.sparse) sums.softmax.add(not_a_number);
      if (!row || !problem.sees(request, query - request.first_query, key)) continue;
      const auto cached = [&](int column) { return cache::column_of<Format>(row, column, problem.value_width); };
      float product = 0;
      for (int column = lane_index(); column < problem.value_width + problem.rope_width; column += warp_size) {
        product += query_at(request.index, query, head, column) * cached(column);
      }
      const float score = reduce_lanes(product, Sum{}) * problem.score_scale();
      const float factor = sums.softmax.raise(score);
      const float weight = sums.softmax.add(score);
      TEGULA_UNROLL
      for (int i = 0; i < lane_columns; ++i) {
        const int column = first_column + i * warp_size + lane_index();
        if (column < problem.value_width) sums.values[i] = sums.values[i] * factor + weight * cached(column);
      }
    }
    return sums;
  }

  TEGULA_DEVICE void operator()() const {
    const SharedArray<float> values{shared_memory()};  // [warp, column]
    const SharedArray<Softmax> scores{values.at(warps * pass_columns)};
    const int own_warp = warp_index();
    const int head = block_index() % problem.heads;
    const int token = block_index() / problem.heads;
    const int query = token % problem.queries;
    const Request request = request_of(token);

    for (int first = 0; first < problem.value_width; first += pass_columns) {
      const Sums own = attend(request, query, head, first);
      TEGULA_UNROLL
      for (int i = 0; i < lane_columns; ++i) {
        values.store(own_warp * pass_columns + i * warp_size + lane_index(), own.values[i]);
      }
      if (lane_index() == 0) scores.store(own_warp, own.softmax);
      sync_block();

      for (int column = thread_index(); column < pass_columns && first + column < problem.value_width;
           column += threads) {
        Softmax softmax;
        float sum = 0;
        for (int warp = 0; warp < warps; ++warp) {
          sum *= softmax.raise(scores.load(warp).base);
          sum += softmax.add(scores.load(warp)) * values.load(warp * pass_columns + column);
        }
        sum *= problem.finish_row(softmax, request.index, query, head);
        problem.out.store(sum, request.index, query, head, first + column);
      }
      sync_block();
    }
  }
};

void run(const Problem& problem, const Resources& resources) {
  with_half_type(problem.out.dtype, [&]<class Plain>() {
    with_cache_format<Plain>(problem.format, [&]<class T>() {
      launch(DecodeRow<T>{problem}, {.blocks = int64_t{problem.tokens()} * problem.heads,
                                     .shared_bytes = DecodeRow<T>::shared_bytes,
                                     .stream = resources.stream});
    });
  });
}

}  // namespace

const Kernel<Problem> decode_gpu{.name = "gpu", .device = DeviceKind::gpu, .run = run};

}  // namespace tegula::mla
