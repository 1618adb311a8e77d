// Function qualifiers that let one source compile for a GPU and for the host.
#pragma once

#ifdef __CUDACC__
#define TEGULA_HOST_DEVICE __host__ __device__ __forceinline__
#define TEGULA_DEVICE __device__ __forceinline__
#elif defined(__HIP__)
#define TEGULA_HOST_DEVICE __attribute__((host, device, always_inline)) inline
#define TEGULA_DEVICE __attribute__((device, always_inline)) inline
#else
#define TEGULA_HOST_DEVICE [[gnu::always_inline]] inline
#define TEGULA_DEVICE inline
#endif

// Register arrays must be indexed by constants, so loops over them are unrolled on a GPU.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define TEGULA_UNROLL _Pragma("unroll")
#define TEGULA_NO_UNROLL _Pragma("unroll 1")
#else
#define TEGULA_UNROLL
#define TEGULA_NO_UNROLL
#endif

#ifdef __HIP__
#include "tegula/math/hip_libm.h"
#endif
