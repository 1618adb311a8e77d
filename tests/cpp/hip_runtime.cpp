// What a HIP build asks of the runtime. This program stands in for the runtime's functions, so it needs no GPU, and
// runs no kernel.
#include <array>
#include <cstring>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <hip/hip_runtime_api.h>

#include "tegula/error.h"
#include "tegula/ssd.h"

namespace {

constexpr std::array chips = {"gfx90a:sramecc+:xnack-", "gfx942", "gfx1100"};

struct Launched {
  int device;
  unsigned threads;
  size_t shared_bytes;
  void* stream;
};

int current_device = 0;
hipError_t launch_status = hipSuccess;
std::vector<Launched> launches;

}  // namespace

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  current_device = device;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  if (device >= std::ssize(chips)) return hipErrorInvalidDevice;
  std::strncpy(properties->gcnArchName, chips[device], sizeof(properties->gcnArchName) - 1);
  properties->multiProcessorCount = 104;
  properties->sharedMemPerBlock = 64 << 10;
  return hipSuccess;
}

hipError_t hipLaunchKernel(const void* /*kernel*/, dim3 /*blocks*/, dim3 dimBlocks, void** /*arguments*/,
                           size_t sharedMemBytes, hipStream_t stream) {
  launches.push_back({current_device, dimBlocks.x, sharedMemBytes, stream});
  return launch_status;
}

namespace tegula {
namespace {

class HipRuntime : public testing::Test {
 protected:
  void SetUp() override {
    launch_status = hipSuccess;
    launches.clear();
  }

  /// Gives the message of the error, if there is one.
  std::string scan_on(int device) {
    const auto tensor = [&](int place, std::initializer_list<int64_t> shape) {
      return Tensor{memory.data() + place * 4096, DType::bf16, {DeviceKind::gpu, device}, shape};
    };
    const Tensor group = tensor(1, {1, 4, 1, 256});
    const SsdScan scan{.x = tensor(0, {1, 4, 1, 64}),
                       .dt = tensor(0, {1, 4, 1}),
                       .A = tensor(0, {1}),
                       .B = group,
                       .C = group,
                       .out = tensor(2, {1, 4, 1, 64})};
    try {
      ssd_scan(scan, {.stream = &stream});
    } catch (const DeviceError& error) {
      return error.what();
    }
    return {};
  }

  std::vector<std::byte> memory = std::vector<std::byte>(3 * 4096);
  int stream = 0;
};

TEST_F(HipRuntime, LaunchesOnTheTensorsDeviceAndTheCallersStream) {
  EXPECT_EQ(scan_on(1), "");
  ASSERT_EQ(launches.size(), 1);
  EXPECT_EQ(launches[0].device, 1);
  EXPECT_EQ(launches[0].stream, &stream);
  EXPECT_EQ(launches[0].threads, 8 * 64);
  EXPECT_LE(launches[0].shared_bytes, 64 << 10);
  EXPECT_EQ(current_device, 0);
}

TEST_F(HipRuntime, LooksPastTheFeaturesOfAChip) { EXPECT_EQ(scan_on(0), ""); }

TEST_F(HipRuntime, RefusesOtherChipsByName) {
  EXPECT_TRUE(scan_on(2).ends_with("GPU 2 is a gfx1100"));
  EXPECT_TRUE(launches.empty());
}

TEST_F(HipRuntime, ReportsWhatFailed) {
  EXPECT_TRUE(scan_on(3).starts_with("HIP failed while querying the device"));
  launch_status = hipErrorInvalidValue;
  EXPECT_TRUE(scan_on(1).starts_with("HIP failed while launching a kernel"));
  EXPECT_EQ(current_device, 0);
}

}  // namespace
}  // namespace tegula
