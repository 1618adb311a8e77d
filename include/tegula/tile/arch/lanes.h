// The family of GPUs that a source is compiled for. HIP compiles for CDNA; the host target emulates it if the build
// defines TEGULA_CDNA as 1.
#pragma once

#ifndef TEGULA_CDNA
#ifdef __HIP__
#define TEGULA_CDNA 1
#else
#define TEGULA_CDNA 0
#endif
#endif

// IWYU pragma: begin_exports
#if TEGULA_CDNA
#include "tegula/tile/arch/cdna_lanes.h"
#else
#include "tegula/tile/arch/nvidia_lanes.h"
#endif
// IWYU pragma: end_exports

namespace tegula::tile {

#if TEGULA_CDNA
using Lanes = arch::CdnaLanes;
#else
using Lanes = arch::NvidiaLanes;
#endif

}  // namespace tegula::tile
