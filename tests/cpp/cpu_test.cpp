// Every instruction set against the baseline. CTest also runs these on emulated older processors, where any
// instruction that leaked from a wider level would trap.
#include <cstdlib>
#include <deque>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "tegula/info.h"
#include "tegula/mla.h"
#include "tegula/ssd.h"

#include "runtime/view.h"

namespace tegula {
namespace {

std::vector<std::string_view> cpu_kernels(std::string_view operation) {
  std::vector<std::string_view> names;
  for (const KernelInfo& kernel : kernels()) {
    if (kernel.operation == operation && kernel.device == DeviceKind::cpu) names.push_back(kernel.name);
  }
  return names;
}

View<1> flat(const Tensor& tensor) { return View<1>(Tensor(tensor.data, tensor.dtype, {}, {tensor.elements()})); }

class CpuLevels : public testing::TestWithParam<DType> {
 protected:
  Tensor random(std::initializer_list<int64_t> shape, float low = -1, float high = 1) {
    Tensor tensor(nullptr, GetParam(), {}, shape);
    tensor.data = storage_.emplace_back(tensor.elements()).data();
    std::uniform_real_distribution<float> values(low, high);
    for (int64_t i = 0; i < tensor.elements(); ++i) flat(tensor).store(values(engine_), i);
    return tensor;
  }

  template <class Call>
  void expect_agreement(std::string_view operation, Call call, size_t (*workspace)(const Call&, std::string_view),
                        void (*run)(const Call&, const Context&)) {
    const auto output_of = [&](std::string_view kernel) {
      call.out.data = random({call.out.elements()}, 100, 200).data;
      std::vector<std::byte> scratch(workspace(call, kernel), std::byte{0xff});
      run(call, {.workspace = scratch, .kernel = kernel});
      return flat(call.out);
    };
    const View<1> expected = output_of("baseline");
    for (const std::string_view kernel : cpu_kernels(operation)) {
      const View<1> found = output_of(kernel);
      double error = 0;
      double norm = 0;
      for (int64_t i = 0; i < call.out.elements(); ++i) {
        error += std::pow(found.load(i) - expected.load(i), 2);
        norm += std::pow(expected.load(i), 2);
      }
      EXPECT_LT(std::sqrt(error / norm), 4e-3) << kernel;
    }
  }

 private:
  std::deque<std::vector<float>> storage_;
  std::mt19937 engine_{0};  // NOLINT(bugprone-random-generator-seed): the same inputs on every run.
};

TEST_P(CpuLevels, AgreeOnTheScan) {
  const SsdScan scan{.x = random({1, 70, 2, 20}),
                     .dt = random({1, 70, 2}),
                     .A = random({2}, -1, 0),
                     .B = random({1, 70, 1, 19}),
                     .C = random({1, 70, 1, 19}),
                     .out = random({1, 70, 2, 20}),
                     .z = random({1, 70, 2, 20}),
                     .dt_softplus = true,
                     .final = StatePool{random({1, 2, 20, 19})}};
  expect_agreement("ssd_scan", scan, ssd_scan_workspace, ssd_scan);
}

TEST_P(CpuLevels, AgreeOnDecode) {
  int32_t length = 299;
  const MlaDecode decode{.q = random({1, 2, 5, 48}),
                         .cache = random({1, 300, 1, 48}),
                         .lengths = Tensor(&length, DType::i32, {}, {1}),
                         .out = random({1, 2, 5, 40}),
                         .causal = true};
  expect_agreement("mla_decode", decode, mla_decode_workspace, mla_decode);
}

INSTANTIATE_TEST_SUITE_P(Halves, CpuLevels, testing::Values(DType::bf16, DType::f16));

TEST(CpuLevelOrder, RunsFromTheWidestToTheBaseline) {
  const std::vector<std::string_view> names = cpu_kernels("ssd_scan");
  EXPECT_EQ(names, cpu_kernels("mla_decode"));
  EXPECT_EQ(names.back(), "baseline");
  if (const char* widest = std::getenv("EXPECTED_LEVEL")) {
    EXPECT_EQ(names.front(), widest);
  }
}

}  // namespace
}  // namespace tegula
