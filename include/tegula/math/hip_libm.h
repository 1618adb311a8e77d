// The C library's functions that kernels use, for HIP. The compiler expands each of them itself, so a build needs none
// of ROCm's device libraries. This is the end of qualifiers.h, which alone includes it.
#pragma once

namespace tegula {

TEGULA_HOST_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
TEGULA_HOST_DEVICE float floorf(float x) { return __builtin_floorf(x); }
TEGULA_HOST_DEVICE float rintf(float x) { return __builtin_rintf(x); }
TEGULA_HOST_DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
TEGULA_HOST_DEVICE float exp2f(float x) { return __builtin_exp2f(x); }
TEGULA_HOST_DEVICE float expf(float x) { return __builtin_expf(x); }
TEGULA_HOST_DEVICE float log2f(float x) { return __builtin_log2f(x); }
TEGULA_HOST_DEVICE float logf(float x) { return __builtin_logf(x); }
TEGULA_HOST_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
TEGULA_HOST_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
TEGULA_HOST_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

}  // namespace tegula
