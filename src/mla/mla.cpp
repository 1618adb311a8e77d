#include "tegula/mla.h"

#include <cmath>

#include "cpu/level.h"
#include "mla/prefixes.h"
#include "mla/problem.h"
#include "mla/rows.h"

namespace tegula {
namespace mla {
namespace {

constexpr std::string_view name = "mla_decode";

const Operation<Problem> operation(name,
                                   {
#if TEGULA_WITH_GPU
                                       &decode_sm90,
                                       &decode_gpu,
#endif
                                   },
                                   cpu::kernels<Problem>());

// CPU kernels are bound by arithmetic, which sharing does not save. Zeros are the schedule that shares nothing.
const Kernel<Problem> schedule_cpu{
    .name = "cpu", .device = DeviceKind::cpu, .run = [](const Problem& problem, const Resources&) {
      std::fill_n(static_cast<Schedule::Entry*>(problem.schedule), problem.batch, Schedule::Entry{});
    }};

const Operation<Problem> scheduling("mla_schedule", {
#if TEGULA_WITH_GPU
                                                        &schedule_gpu,
#endif
                                                        &schedule_cpu,
                                                    });

Argument indices(const Checker& check, std::string_view argument, const Tensor& tensor) {
  return check(argument, tensor).dtype({DType::i32}).contiguous_last_axis();
}

const int* data_of(const std::optional<Tensor>& tensor) {
  return tensor ? static_cast<const int*>(tensor->data) : nullptr;
}

int narrow(std::string_view what, int64_t size) {
  if (size > INT32_MAX) refuse(name, what, " must be below 2^31, found ", size);
  return static_cast<int>(size);
}

// The columns of a joined tensor that follow its latent part.
View<4> rope_columns(View<4> joined, int value_width) {
  if (joined) joined.data = joined.at<bf16>(0, 0, 0, value_width);
  return joined;
}

void read_queries(const MlaDecode& call, const Checker& check, const QueryAxes& axes, Problem& problem) {
  problem.queries = narrow("q's number of queries", axes.queries);
  problem.heads = narrow("q's number of heads", size_from_end(call.q, 1));
  narrow("q's number of rows", (axes.ragged ? 1 : axes.batch) * axes.queries * problem.heads);
  const Axis heads{"heads", problem.heads};
  const int width = narrow("q's width", size_from_end(call.q, 0));

  Argument out = check("out", call.out).dtype({call.q.dtype});
  axes.expect(out, heads, Axis{"value_width", call.q_rope ? width : -1});
  const int64_t value_width = size_from_end(call.out, 0);
  if (value_width < 1 || value_width > width) {
    refuse(name, "value_width, the last axis of out, must be from 1 to q's width of ", width, ", found ", value_width);
  }
  out.contiguous_last_axis().writable().apart_from("q", call.q).apart_from("cache", call.cache);
  problem.value_width = static_cast<int>(value_width);
  problem.out = view_with_batch<4>(call.out);
  problem.q_latent = view_with_batch<4>(call.q);
  problem.q_rope = rope_columns(problem.q_latent, problem.value_width);
  problem.rope_width = width - problem.value_width;

  if (call.q_rope) {
    axes.expect(check("q_rope", *call.q_rope).dtype({call.q.dtype}).contiguous_last_axis(), heads, Axis{"rope_width"});
    out.apart_from("q_rope", *call.q_rope);
    problem.q_rope = view_with_batch<4>(*call.q_rope);
    problem.rope_width = narrow("q_rope's width", size_from_end(*call.q_rope, 0));
  }
  if (call.lse) {
    axes.expect(check("lse", *call.lse).dtype({DType::f32}).writable().apart_from("out", call.out), heads);
    problem.lse = view_with_batch<3>(*call.lse);
  }
}

void read_cache(const MlaDecode& call, const Checker& check, Problem& problem) {
  const Axis width = call.cache_rope ? Axis{"value_width", problem.value_width}
                                     : Axis{"width", int64_t{problem.value_width} + problem.rope_width};
  Argument cache = check("cache", call.cache).dtype({call.q.dtype}).contiguous_last_axis();
  cache.shape({call.page_table ? Axis{"pages"} : Axis{"batch", problem.batch}, {"page_size"}, {"kv_heads"}, width});
  const auto& shape = call.cache.shape;
  if (shape[2] == 0 || problem.heads % shape[2] != 0) {
    cache.refuse("must have a number of KV heads that divides q's ", problem.heads, " heads, found ", shape[2]);
  }
  problem.kv_heads = narrow("cache's number of KV heads", shape[2]);
  problem.by_group = Divider(std::max(problem.heads / problem.kv_heads, 1));
  problem.latent = View<4>(call.cache);
  problem.rope = rope_columns(problem.latent, problem.value_width);
  if (call.cache_rope) {
    check("cache_rope", *call.cache_rope)
        .dtype({call.q.dtype})
        .shape(
            {{"pages", shape[0]}, {"page_size", shape[1]}, {"kv_heads", shape[2]}, {"rope_width", problem.rope_width}})
        .contiguous_last_axis();
    check("out", call.out).apart_from("cache_rope", *call.cache_rope);
    problem.rope = View<4>(*call.cache_rope);
  }
}

Pages read_table(const Checker& check, const Tensor& table, const std::optional<Tensor>& starts, int batch) {
  if (starts) {
    indices(check, "page_table", table).shape({{"entries"}});
    indices(check, "page_starts", *starts).shape({{"batch + 1", batch + 1}});
  } else {
    indices(check, "page_table", table).shape({{"batch", batch}, {"max_pages"}});
  }
  return {.table = static_cast<const int*>(table.data),
          .stride = starts ? 0 : table.strides[0],
          .starts = data_of(starts),
          .entries = narrow("page_table's length", size_from_end(table, 0))};
}

Pages read_pages(const MlaDecode& call, const Checker& check, int batch) {
  if (call.page_starts && !call.page_table) refuse(name, "page_starts must come with a page_table, found none");
  Pages pages = call.page_table ? read_table(check, *call.page_table, call.page_starts, batch) : Pages{};
  if (call.cache.shape[1] == 0) return {.entries = 0};
  pages.size = narrow("cache's page size", call.cache.shape[1]);
  pages.count = narrow("cache's number of pages", call.cache.shape[0]);
  pages.by_size = Divider(pages.size);
  return pages;
}

void* read_schedule(Argument argument, const Tensor& schedule, int batch) {
  static_assert(sizeof(Schedule::Entry) == MlaSchedule::columns * sizeof(int32_t));
  argument.dtype({DType::i32}).shape({{"batch", batch}, {"columns", MlaSchedule::columns}}).contiguous();
  return schedule.data;
}

void read_scoring(const MlaDecode& call, const Checker& check, const QueryAxes& axes, Problem& problem) {
  if (call.mask) {
    Argument mask = check("mask", *call.mask).dtype({DType::boolean, DType::u8});
    axes.expect(mask, Axis{"new_keys"});
    problem.mask = view_with_batch<3>(*call.mask);
    problem.mask_columns = narrow("mask's width", size_from_end(*call.mask, 0));
    const int64_t needed = axes.ragged ? 1 : axes.queries;
    if (problem.mask_columns < needed) {
      mask.refuse("must have at least ", needed, " columns, found ", problem.mask_columns);
    }
  }
  if (call.sinks) check("sinks", *call.sinks).dtype({DType::f32}).shape({{"heads", problem.heads}});
  problem.sinks = View<1>(call.sinks);
  const float scale = call.scale.value_or(1 / std::sqrt(static_cast<float>(problem.value_width + problem.rope_width)));
  if (!std::isfinite(scale)) refuse(name, "scale must be finite, found ", scale);
  problem.log2_scale = scale * log2_e;
  problem.empty_lse = call.empty_lse;
  problem.causal = call.causal;
  problem.batch_invariant = call.batch_invariant;
}

Problem read_problem(const MlaDecode& call) {
  const Checker check(name, "q", call.q);
  QueryAxes axes{.ragged = call.query_starts.has_value()};
  axes.expect(check("q", call.q).dtype({DType::bf16, DType::f16}).contiguous_last_axis(), Axis{"heads"}, Axis{"width"});
  axes.read_sizes(call.q);
  indices(check, "lengths", call.lengths).shape({{"batch", axes.batch}});

  Problem problem{};
  problem.batch = narrow("the batch size", call.lengths.shape[0]);
  problem.lengths = static_cast<const int*>(call.lengths.data);
  if (axes.ragged) indices(check, "query_starts", *call.query_starts).shape({{"batch + 1", problem.batch + 1}});
  problem.query_starts = data_of(call.query_starts);
  read_queries(call, check, axes, problem);
  read_cache(call, check, problem);
  problem.pages = read_pages(call, check, problem.batch);
  read_scoring(call, check, axes, problem);
  if (call.schedule) problem.schedule = read_schedule(check("schedule", *call.schedule), *call.schedule, problem.batch);
  return problem;
}

Problem read_problem(const MlaSchedule& call) {
  const Checker check("mla_schedule", "lengths", call.lengths);
  indices(check, "lengths", call.lengths).shape({{"batch"}});
  if (call.page_size < 1 || call.page_size > INT32_MAX) {
    refuse("mla_schedule", "page_size must be from 1 to ", INT32_MAX, ", found ", call.page_size);
  }
  Problem problem{};
  problem.batch = narrow("the batch size", call.lengths.shape[0]);
  problem.lengths = static_cast<const int*>(call.lengths.data);
  problem.pages = read_table(check, call.page_table, call.page_starts, problem.batch);
  problem.pages.size = static_cast<int>(call.page_size);
  problem.pages.by_size = Divider(call.page_size);
  problem.pages.count = INT32_MAX;
  problem.schedule = read_schedule(
      check("out", call.out).apart_from("page_table", call.page_table).apart_from("lengths", call.lengths), call.out,
      problem.batch);
  return problem;
}

void check_starts(std::string_view argument, const int* starts, int batch, int64_t limit) {
  int64_t previous = 0;
  for (int index = 0; starts != nullptr && index <= batch; ++index) {
    const int64_t start = starts[index];
    if (start < previous || start > limit) {
      refuse(name, argument, "[", index, "] must be from ", previous, " to ", limit, ", found ", start);
    }
    previous = start;
  }
}

// Where index tensors can be read without a wait, what a GPU would answer with NaN is refused.
void check_contents(const Problem& problem) {
  const Pages& pages = problem.pages;
  check_starts("query_starts", problem.query_starts, problem.batch, problem.queries);
  check_starts("page_starts", pages.starts, problem.batch, pages.entries);
  for (int index = 0; index < problem.batch; ++index) {
    const Request request = problem.request(index);
    if (problem.mask && request.queries > problem.mask_columns) {
      refuse(name, "mask must have a column for each of request ", index, "'s ", request.queries, " queries, found ",
             problem.mask_columns);
    }
    if (request.broken) {
      const auto most = std::min<int64_t>(int64_t{pages.span(index).count} * pages.size, Problem::max_length);
      refuse(name, "lengths[", index, "] must be from 0 to ", most, ", which its pages hold, found ",
             problem.lengths[index]);
    }
    for (int64_t key = 0, entry = request.first_entry; key < request.length; key += pages.size, ++entry) {
      if (pages.page(index, static_cast<int>(entry)) != no_page) continue;
      refuse(name, "page_table must hold pages from 0 to ", pages.count - 1, ", found ",
             pages.table[index * pages.stride + entry], " for request ", index);
    }
  }
}

}  // namespace
}  // namespace mla

size_t mla_decode_workspace(const MlaDecode& decode, std::string_view kernel) {
  const mla::Problem problem = mla::read_problem(decode);
  return decode.out.elements() == 0 ? 0 : mla::operation.workspace(problem, decode.q.device, kernel);
}

void mla_decode(const MlaDecode& decode, const Context& context) {
  const mla::Problem problem = mla::read_problem(decode);
  if (device_info(decode.q.device).kind == DeviceKind::cpu) mla::check_contents(problem);
  if (decode.out.elements() > 0) mla::operation.run(problem, decode.q.device, context);
}

void mla_schedule(const MlaSchedule& schedule, const Context& context) {
  mla::scheduling.run(mla::read_problem(schedule), schedule.lengths.device, context);
}

}  // namespace tegula
