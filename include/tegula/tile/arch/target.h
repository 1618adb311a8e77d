// Picks the target. A GPU and its emulation define the same functions, with one instruction or launch behind each.
#pragma once

// IWYU pragma: begin_exports
#include "tegula/tile/arch/lanes.h"

#ifdef __HIP__
#include "tegula/tile/arch/cdna/grid.h"
#include "tegula/tile/arch/cdna/matrix.h"
#include "tegula/tile/arch/cdna/memory.h"
#include "tegula/tile/arch/cdna/thread.h"
#include "tegula/tile/arch/hip/launch.h"
#elif defined(__CUDACC__)
#include "tegula/tile/arch/cuda/launch.h"
#include "tegula/tile/arch/cuda/tensor_map.h"
#include "tegula/tile/arch/sm80/grid.h"
#include "tegula/tile/arch/sm80/matrix.h"
#include "tegula/tile/arch/sm80/memory.h"
#include "tegula/tile/arch/sm80/thread.h"
#include "tegula/tile/arch/sm90/barrier.h"
#include "tegula/tile/arch/sm90/cluster.h"
#include "tegula/tile/arch/sm90/tma.h"
#include "tegula/tile/arch/sm90/wgmma.h"
#else
#include "tegula/tile/arch/host/grid.h"
#include "tegula/tile/arch/host/launch.h"
#include "tegula/tile/arch/host/memory.h"
#include "tegula/tile/arch/host/thread.h"
#if TEGULA_CDNA
#include "tegula/tile/arch/host/cdna.h"
#else
#include "tegula/tile/arch/host/barrier.h"
#include "tegula/tile/arch/host/cluster.h"
#include "tegula/tile/arch/host/matrix.h"
#include "tegula/tile/arch/host/tensor_map.h"
#include "tegula/tile/arch/host/tma.h"
#include "tegula/tile/arch/host/wgmma.h"
#endif
#endif
// IWYU pragma: end_exports
