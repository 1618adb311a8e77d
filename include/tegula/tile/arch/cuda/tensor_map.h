// Encodes TMA descriptors. The encoder is looked up at run time, so nothing links against the driver.
#pragma once

#include <cuda.h>

#include "tegula/tile/arch/cuda/status.h"
#include "tegula/tile/arch/types.h"

namespace tegula::tile::arch {

using TensorMap = CUtensorMap;

inline TensorMap make_tensor_map(const TensorMapSpec& spec) {
  static const auto encode = [] {
    void* function = nullptr;
    check_status(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
                 "looking up the TMA encoder");
    if (function == nullptr) throw DeviceError("the CUDA driver must be version 12.0 or later");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  cuuint64_t sizes[TensorMapSpec::max_rank];
  cuuint64_t strides[TensorMapSpec::max_rank];
  cuuint32_t box[TensorMapSpec::max_rank];
  const cuuint32_t steps[TensorMapSpec::max_rank] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < spec.rank; ++axis) {
    sizes[axis] = spec.sizes[axis];
    strides[axis] = spec.stride_bytes[axis];
    box[axis] = spec.box[axis];
  }
  const auto type = spec.is_bf16              ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                    : spec.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : spec.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                              : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = spec.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : spec.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : spec.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  TensorMap map;
  const CUresult status = encode(&map, type, spec.rank, const_cast<void*>(spec.data), sizes, strides + 1, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw DeviceError("CUDA refused a TMA descriptor, with error " + std::to_string(status));
  return map;
}

}  // namespace tegula::tile::arch
