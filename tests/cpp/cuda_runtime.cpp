// Which NVIDIA GPUs a build for sm_86 and sm_100 takes. The linker sends its queries here, where device n
// has the compute capability n.
#include <string>

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include "tegula/error.h"

#include "runtime/device.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? device / 10 : device % 10;
  return cudaSuccess;
}

namespace tegula {
namespace {

std::string refusal_of(int capability) {
  try {
    EXPECT_EQ(query_device({DeviceKind::gpu, capability}).capability, capability);
  } catch (const DeviceError& error) {
    return error.what();
  }
  return {};
}

TEST(CudaRuntime, TakesLaterGpusOfAFamilyAndAllAfterTheLast) {
  for (const int capability : {86, 89, 100, 103, 120}) EXPECT_EQ(refusal_of(capability), "");
}

TEST(CudaRuntime, SaysHowToBuildForTheOthers) {
  for (const int capability : {80, 90}) {
    const std::string message = refusal_of(capability);
    EXPECT_TRUE(message.ends_with("TEGULA_ARCHITECTURES=" + std::to_string(capability) + "`")) << message;
    EXPECT_NE(message.find("for sm_86, sm_100, and PTX"), std::string::npos) << message;
  }
}

TEST(CudaRuntime, RefusesGpusBeforeAmpere) {
  EXPECT_EQ(refusal_of(75), "tegula needs an NVIDIA GPU of sm_80 (Ampere) or later, and GPU 75 is an sm_75");
}

}  // namespace
}  // namespace tegula
