// Function qualifiers that let one source compile for a GPU and for the host.
#pragma once

#ifdef __CUDACC__
#define TEGULA_HOST_DEVICE __host__ __device__ __forceinline__
#define TEGULA_DEVICE __device__ __forceinline__
#else
#define TEGULA_HOST_DEVICE [[gnu::always_inline]] inline
#define TEGULA_DEVICE inline
#endif

// Register arrays must be indexed by constants, so loops over them are unrolled on a GPU.
#ifdef __CUDA_ARCH__
#define TEGULA_UNROLL _Pragma("unroll")
#define TEGULA_NO_UNROLL _Pragma("unroll 1")
#else
#define TEGULA_UNROLL
#define TEGULA_NO_UNROLL
#endif
