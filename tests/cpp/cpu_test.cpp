// Every CPU kernel, at every level that the processor runs, against its definition. CTest also runs these on emulated
// processors: AArch64, and older x86-64 ones, where any instruction that leaked from a wider level would trap.
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include <gtest/gtest.h>

#include "tegula/conv.h"
#include "tegula/info.h"
#include "tegula/layout.h"
#include "tegula/math/formats.h"
#include "tegula/mla.h"
#include "tegula/norm.h"
#include "tegula/ssd.h"

#include "definitions.h"
#include "runtime/view.h"

namespace tegula {
namespace {

using definition::Inputs;
using definition::Values;
using Shape = std::initializer_list<int64_t>;

std::vector<std::string_view> cpu_kernels(std::string_view operation) {
  std::vector<std::string_view> names;
  for (const KernelInfo& kernel : kernels()) {
    if (kernel.operation == operation && kernel.device == DeviceKind::cpu) names.push_back(kernel.name);
  }
  return names;
}

View<1> flat(const Tensor& tensor) { return View<1>(Tensor(tensor.data, tensor.dtype, {}, {tensor.elements()})); }

Values values_of(const Tensor& tensor) {
  const View<1> view = flat(tensor);
  Values values(tensor.elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = view.load(i);
  return values;
}

Inputs values_of(std::span<const Tensor> tensors) {
  Inputs inputs;
  for (const Tensor& tensor : tensors) inputs.push_back(values_of(tensor));
  return inputs;
}

double dot(const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

double relative_error(const Tensor& found, const Values& expected) {
  Values errors = values_of(found);
  for (size_t i = 0; i < errors.size(); ++i) errors[i] -= expected[i];
  return std::sqrt(dot(errors, errors) / dot(expected, expected));
}

/// A level, a type, and whether sizes end within a vector.
class CpuLevels : public testing::TestWithParam<std::tuple<std::string_view, DType, bool>> {
 protected:
  const DType dtype = std::get<DType>(GetParam());
  const bool ragged = std::get<bool>(GetParam());
  const double tolerance = dtype == DType::bf16 ? 4e-3 : dtype == DType::f16 ? 1e-3 : 2e-5;
  const Context context{.kernel = std::get<std::string_view>(GetParam()),
                        .allocate = [this](size_t bytes) { return poisoned(bytes); }};
  std::mt19937 engine{0};  // NOLINT(bugprone-random-generator-seed): the same inputs on every run.

  /// Floats are NaN.
  Tensor empty(DType type, std::span<const int64_t> shape) {
    Tensor tensor(nullptr, type, {}, shape);
    tensor.data = poisoned(tensor.elements() * size_of(type)).data();
    return tensor;
  }
  Tensor empty(DType type, Shape shape) { return empty(type, std::span(shape)); }
  Tensor like(const Tensor& tensor) { return empty(tensor.dtype, std::span(tensor.shape).first(tensor.rank)); }

  Tensor randomize(const Tensor& tensor, float low = -1, float high = 1) {
    std::uniform_real_distribution<float> values(low, high);
    const View<1> view = flat(tensor);
    for (int64_t i = 0, end = tensor.elements(); i < end; ++i) view.store(values(engine), i);
    return tensor;
  }
  Tensor random(Shape shape, float low = -1, float high = 1) { return randomize(empty(dtype, shape), low, high); }

  /// Along a random direction, a gradient's error is about as large as its norm of errors.
  void expect_gradients(Values (*function)(const Inputs&), const Inputs& inputs, const Tensor& dout,
                        std::span<const Tensor> gradients) {
    constexpr double distance = 1e-5;
    for (size_t k = 0; k < gradients.size(); ++k) {
      Values direction(inputs[k].size());
      for (double& value : direction) value = engine() % 2 == 0 ? 1 : -1;
      const auto loss = [&](double step) {
        Inputs moved = inputs;
        for (size_t i = 0; i < direction.size(); ++i) moved[k][i] += step * direction[i];
        return dot(function(moved), values_of(dout));
      };
      const Values found = values_of(gradients[k]);
      const double slope = (loss(distance) - loss(-distance)) / (2 * distance);
      EXPECT_LT(std::abs(dot(found, direction) - slope), 4 * tolerance * std::sqrt(dot(found, found))) << "input " << k;
    }
  }

  /// In the order of `definition::scan`.
  std::vector<Tensor> scan_inputs(int64_t length) {
    const int64_t head_dim = ragged ? 21 : 64;
    const int64_t state = ragged ? 27 : 16;
    return {random({1, length, 3, head_dim}), random({1, length, 3}),
            random({3}, -0.3F, -0.01F),       random({1, length, 1, state}),
            random({1, length, 1, state}),    random({3}),
            random({1, length, 3, head_dim}), random({3}),
            random({1, 3, head_dim, state})};
  }

  /// In the order of `definition::convolve`.
  std::vector<Tensor> conv_inputs(int64_t length) {
    const int64_t channels = ragged ? 37 : 48;
    return {random({1, length, channels}), random({channels, 4}), random({channels}), random({1, channels, 3})};
  }

  /// Transposes into a format and back, and compares both with its scalar rules.
  template <class T>
  void expect_conversion(DType format) {
    const int64_t rows = ragged ? 131 : 64;
    const Tensor x = random({rows, 128}, -12, 12);
    for (int64_t i = 0; i < x.elements(); ++i)
      flat(x).store(std::exp2(flat(x).load(i)) * (i % 3 == 0 ? -1.0F : 1.0F), i);
    const Tensor codes = empty(format, {128, rows});
    const Tensor restored = empty(DType::f32, {rows, 128});
    transpose(x, 0, 1, codes, context);
    transpose(codes, 0, 1, restored, context);
    Values expected = values_of(x);
    for (double& value : expected) value = to_float(from_float<T>(static_cast<float>(value)));
    EXPECT_TRUE(values_of(restored) == expected) << format;
  }

  template <class T>
  void expect_quantization(DType codes, Packing packing) {
    const int64_t columns = ragged ? 74 : 128;
    const int64_t blocks = (columns + 31) / 32;
    const Tensor x = random({5, columns});
    const Quantized quantized{.codes = empty(codes, {5, columns * T::width / 8}),
                              .scales = empty(DType::f32, {5, blocks}),
                              .block = ScaleBlock{1, 32},
                              .packing = packing};
    const Tensor restored = empty(DType::f32, {5, columns});
    quantize(x, quantized, {}, context);
    dequantize(quantized, restored, false, context);

    Values expected = values_of(x);
    for (int64_t block = 0; block < 5 * blocks; ++block) {
      const int64_t first = block % blocks * 32;
      const std::span values(&expected[block / blocks * columns + first], std::min<int64_t>(32, columns - first));
      const float scale =
          static_cast<float>(std::abs(std::ranges::max(values, {}, [](double v) { return std::abs(v); }))) / T::max;
      for (double& value : values) value = T::decode(T::encode(static_cast<float>(value) / scale)) * scale;
    }
    EXPECT_TRUE(values_of(restored) == expected) << codes;
  }

  /// Decodes from two pages of 40 tokens, through a page table and through indices.
  void expect_attention(CacheFormat format, DType storage, int64_t token_size, int64_t width, int64_t value_width,
                        int64_t heads) {
    SCOPED_TRACE(format);
    std::vector<int> slots(80);
    std::iota(slots.begin(), slots.end(), 0);
    float scale = 0.5F;
    MlaTokens tokens{.cache = empty(storage, {2, 40, 1, token_size}),
                     .slots = Tensor(slots.data(), DType::i32, {}, {80}),
                     .latent = random({80, width}),
                     .format = format};
    if (format == CacheFormat::e4m3 || format == CacheFormat::e5m2)
      tokens.cache_scale = Tensor(&scale, DType::f32, {}, {1});
    mla_write(tokens, context);
    const Values written = values_of(std::exchange(tokens.latent, empty(DType::f32, {80, width})));
    mla_gather(tokens, context);
    EXPECT_LT(relative_error(tokens.latent, written), 0.08);

    std::ranges::rotate(slots, slots.begin() + 40);
    int table[] = {1, 0};
    int length = 71;
    MlaDecode decode{.q = random({1, 1, heads, width}, -4, 4),
                     .cache = tokens.cache,
                     .out = empty(dtype, {1, 1, heads, value_width}),
                     .format = format,
                     .cache_scale = tokens.cache_scale};
    if (ragged) {
      std::ranges::shuffle(slots, engine);
      decode.indices = Tensor(slots.data(), DType::i32, {}, {1, 1, length});
    } else {
      decode.lengths = Tensor(&length, DType::i32, {}, {1});
      decode.page_table = Tensor(table, DType::i32, {}, {1, 2});
    }
    mla_decode(decode, context);
    const Values expected = definition::attend(values_of(decode.q), values_of(tokens.latent),
                                               std::span(slots).first(length), width, value_width);
    EXPECT_LT(relative_error(decode.out, expected), tolerance);
  }

 private:
  std::span<std::byte> poisoned(size_t bytes) { return storage_.emplace_back(bytes, std::byte{0xff}); }

  std::deque<std::vector<std::byte>> storage_;
};

TEST_P(CpuLevels, Scan) {
  const std::vector<Tensor> in = scan_inputs(75);
  const SsdScan scan{.x = in[0],
                     .dt = in[1],
                     .A = in[2],
                     .B = in[3],
                     .C = in[4],
                     .out = like(in[0]),
                     .D = in[5],
                     .z = in[6],
                     .dt_bias = in[7],
                     .dt_softplus = true,
                     .initial = StatePool{in[8]}};
  ssd_scan(scan, context);
  EXPECT_LT(relative_error(scan.out, definition::scan(values_of(in))), tolerance);

  std::vector<Tensor> d = in;
  for (Tensor& gradient : d) gradient = like(gradient);
  randomize(scan.out);
  ssd_scan_backward(scan,
                    {.out = scan.out,
                     .x = d[0],
                     .dt = d[1],
                     .A = d[2],
                     .B = d[3],
                     .C = d[4],
                     .D = d[5],
                     .z = d[6],
                     .dt_bias = d[7],
                     .initial = d[8]},
                    context);
  expect_gradients(definition::scan, values_of(in), scan.out, d);
}

TEST_P(CpuLevels, ScanInShortParts) {
  const std::vector<Tensor> in = scan_inputs(30);
  const Values expected = definition::scan(values_of(in));
  const Tensor out = like(in[0]);
  const Tensor between = empty(DType::f32, std::span(in[8].shape).first(4));
  for (const int64_t first : {0, 15}) {
    const auto part = [&](Tensor tensor) {
      tensor.data = static_cast<std::byte*>(tensor.data) + first * tensor.strides[1] * size_of(dtype);
      tensor.shape[1] = 15;
      return tensor;
    };
    ssd_scan({.x = part(in[0]),
              .dt = part(in[1]),
              .A = in[2],
              .B = part(in[3]),
              .C = part(in[4]),
              .out = part(out),
              .D = in[5],
              .z = part(in[6]),
              .dt_bias = in[7],
              .dt_softplus = true,
              .initial = StatePool{first == 0 ? in[8] : between},
              .final = StatePool{between}},
             context);
  }
  EXPECT_LT(relative_error(out, expected), tolerance);
}

TEST_P(CpuLevels, ScanStep) {
  const std::vector<Tensor> in = scan_inputs(ragged ? 3 : 1);
  const Values expected = definition::scan(values_of(in));
  const Tensor out = like(in[0]);
  ssd_step({.state = in[8],
            .x = in[0],
            .dt = in[1],
            .A = in[2],
            .B = in[3],
            .C = in[4],
            .out = out,
            .D = in[5],
            .z = in[6],
            .dt_bias = in[7],
            .dt_softplus = true},
           context);
  EXPECT_LT(relative_error(out, expected), tolerance);
}

TEST_P(CpuLevels, Convolution) {
  const std::vector<Tensor> in = conv_inputs(75);
  const CausalConv conv{.x = in[0], .weight = in[1], .bias = in[2], .initial = StatePool{in[3]}};
  const Tensor out = like(in[0]);
  causal_conv(conv, out, {}, context);
  EXPECT_LT(relative_error(out, definition::convolve(values_of(in))), tolerance);

  const std::vector d{like(in[0]), like(in[1]), like(in[2]), like(in[3])};
  causal_conv_backward(conv, {.out = randomize(out), .x = d[0], .weight = d[1], .bias = d[2], .initial = d[3]},
                       context);
  expect_gradients(definition::convolve, values_of(in), out, d);
}

TEST_P(CpuLevels, ConvolutionOfContiguousTokens) {
  const std::vector<Tensor> in = conv_inputs(ragged ? 75 : 64);
  const auto in_runs = [&](const Tensor& tensor) {
    Tensor other = like(tensor);
    other.strides = {tensor.elements(), 1, tensor.shape[1]};
    convert(tensor, other);
    return other;
  };
  const CausalConv conv{.x = in_runs(in[0]), .weight = in[1], .bias = in[2], .initial = StatePool{in[3]}};
  const Tensor runs = in_runs(in[0]);
  const Tensor out = like(in[0]);
  causal_conv(conv, runs, {}, context);
  convert(runs, out);
  EXPECT_LT(relative_error(out, definition::convolve(values_of(in))), tolerance);

  const std::vector d{like(in[0]), like(in[1]), like(in[2]), like(in[3])};
  causal_conv_backward(conv, {.out = in_runs(randomize(out)), .x = runs, .weight = d[1], .bias = d[2], .initial = d[3]},
                       context);
  convert(runs, d[0]);
  expect_gradients(definition::convolve, values_of(in), out, d);
}

TEST_P(CpuLevels, ConvolutionStep) {
  std::vector<Tensor> in = conv_inputs(2);
  const Tensor out = like(in[0]);
  for (int step = 0; step < 2; ++step) {  // The second reads the state that the first wrote.
    const Inputs before = values_of(in);
    causal_conv_step({.state = in[3], .x = in[0], .weight = in[1], .out = out, .bias = in[2]}, context);
    EXPECT_LT(relative_error(out, definition::convolve(before)), tolerance);
    const Values state = values_of(in[3]);
    for (size_t channel = 0, channels = before[2].size(); channel < channels; ++channel) {
      const Values expected{before[3][3 * channel + 2], before[0][channel], before[0][channels + channel]};
      EXPECT_EQ(Values(&state[3 * channel], &state[3 * channel] + 3), expected);
    }
  }
}

TEST_P(CpuLevels, Norm) {
  const int64_t channels = ragged ? 37 : 48;
  const std::vector in{random({20, channels}), random({channels}), random({20, channels})};
  const RmsNorm norm{.x = in[0], .weight = in[1], .z = in[2], .norm_before_gate = false};
  const Tensor out = like(in[0]);
  rms_norm(norm, out, context);
  EXPECT_LT(relative_error(out, definition::normalize(values_of(in))), tolerance);

  const std::vector d{like(in[0]), like(in[1]), like(in[2])};
  rms_norm_backward(norm, {.out = randomize(out), .x = d[0], .weight = d[1], .z = d[2]}, context);
  expect_gradients(definition::normalize, values_of(in), out, d);
}

TEST_P(CpuLevels, Layout) {
  expect_conversion<float>(DType::f32);
  expect_conversion<f16>(DType::f16);
  expect_conversion<bf16>(DType::bf16);
  expect_conversion<e4m3>(DType::e4m3);
  expect_conversion<e5m2>(DType::e5m2);
  expect_conversion<e4m3fnuz>(DType::e4m3fnuz);
  expect_conversion<i8>(DType::i8);
  expect_quantization<e4m3>(DType::e4m3, Packing::none);
  expect_quantization<i8>(DType::i8, Packing::none);
  expect_quantization<e2m1>(DType::u8, Packing::e2m1);
  expect_quantization<i4>(DType::u8, Packing::int4);
}

TEST_P(CpuLevels, PermutationOfShortAxes) {
  const int64_t inner = ragged ? 3 : 2;
  const Tensor x = random({5, 67, inner});
  const Tensor out = empty(dtype, {67, 5, inner});
  permute(x, {1, 0, 2}, out, context);
  Values expected;
  for (int64_t i = 0; i < x.elements(); ++i)
    expected.push_back(View<3>(x).load(i / inner % 5, i / inner / 5, i % inner));
  EXPECT_TRUE(values_of(out) == expected);
}

TEST_P(CpuLevels, Merge) {
  const int64_t width = ragged ? 71 : 128;
  const auto part = [&] {
    return PartialAttention{random({2, 9, width}), randomize(empty(DType::f32, {2, 9}), -3, 3)};
  };
  const std::vector parts{part(), part()};
  const PartialAttention merged{like(parts[0].out), like(parts[0].lse)};
  merge_attention(parts, merged, context);
  Values expected = values_of(parts[0].out);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    const double odds = std::exp(double{flat(parts[1].lse).load(i / width)} - flat(parts[0].lse).load(i / width));
    expected[i] = (expected[i] + odds * flat(parts[1].out).load(i)) / (1 + odds);
  }
  EXPECT_LT(relative_error(merged.out, expected), tolerance);
}

using CpuLevelsOfHalves = CpuLevels;

TEST_P(CpuLevelsOfHalves, Attention) {
  const int64_t width = ragged ? 45 : 96;
  const int64_t value_width = ragged ? 39 : 64;
  expect_attention(CacheFormat::plain, dtype, width, width, value_width, ragged ? 3 : 16);
  expect_attention(CacheFormat::e4m3, DType::e4m3, width, width, value_width, ragged ? 5 : 8);
  expect_attention(CacheFormat::e5m2, DType::e5m2, width, width, value_width, ragged ? 11 : 20);
  expect_attention(CacheFormat::deepseek_v32, DType::u8, 656, 576, 512, ragged ? 1 : 12);
  expect_attention(CacheFormat::deepseek_v4, DType::u8, 584, 512, 512, ragged ? 2 : 4);
  expect_attention(CacheFormat::int8, DType::u8, 656, 576, 512, ragged ? 6 : 16);
  expect_attention(CacheFormat::int4, DType::u8, 416, 576, 512, ragged ? 3 : 32);
}

INSTANTIATE_TEST_SUITE_P(Each, CpuLevels,
                         testing::Combine(testing::ValuesIn(cpu_kernels("ssd_scan")),
                                          testing::Values(DType::f32, DType::bf16, DType::f16), testing::Bool()));
INSTANTIATE_TEST_SUITE_P(Each, CpuLevelsOfHalves,
                         testing::Combine(testing::ValuesIn(cpu_kernels("mla_decode")),
                                          testing::Values(DType::bf16, DType::f16), testing::Bool()));

TEST(CpuLevelOrder, RunsFromTheWidestToTheBaseline) {
  const std::vector<std::string_view> names = cpu_kernels("ssd_scan");
  EXPECT_EQ(names, cpu_kernels("mla_decode"));
  EXPECT_EQ(names.back(), "baseline");
  if (const char* widest = std::getenv("EXPECTED_LEVEL")) {
    EXPECT_EQ(names.front(), widest);
  }
}

// Sizing a workspace reads no float, so these tensors need no memory behind them.
TEST(CpuWorkspace, DoesNotGrowWithTheLength) {
  const auto workspaces = [](int32_t length, int64_t heads) {
    uintptr_t address = 0;
    const auto tensor = [&](Shape shape) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return Tensor(reinterpret_cast<void*>(address += uintptr_t{1} << 40), DType::bf16, {}, shape);
    };
    const SsdScan scan{.x = tensor({1, length, heads, 64}),
                       .dt = tensor({1, length, heads}),
                       .A = tensor({heads}),
                       .B = tensor({1, length, 1, 128}),
                       .C = tensor({1, length, 1, 128}),
                       .out = tensor({1, length, heads, 64})};
    const MlaDecode decode{.q = tensor({1, 1, heads, 576}),
                           .cache = tensor({1, length, 1, 576}),
                           .lengths = Tensor(&length, DType::i32, {}, {1}),
                           .out = tensor({1, 1, heads, 512})};
    const CausalConv conv{.x = tensor({1, length, 64 * heads}), .weight = tensor({64 * heads, 4})};
    const CausalConvGradients dconv{.out = tensor({1, length, 64 * heads}),
                                    .x = tensor({1, length, 64 * heads}),
                                    .weight = tensor({64 * heads, 4})};
    const RmsNorm norm{.x = tensor({length, 64 * heads}), .weight = tensor({64 * heads})};
    const RmsNormGradients dnorm{
        .out = tensor({length, 64 * heads}), .x = tensor({length, 64 * heads}), .weight = tensor({64 * heads})};
    return std::array{ssd_scan_workspace(scan), mla_decode_workspace(decode),
                      causal_conv_backward_workspace(conv, dconv), rms_norm_backward_workspace(norm, dnorm)};
  };
  for (const int64_t heads : {1, 80}) EXPECT_EQ(workspaces(1 << 14, heads), workspaces(1 << 22, heads)) << heads;
}

}  // namespace
}  // namespace tegula
