// Picks the target. Each one defines the same functions, with one instruction or launch behind each.
#pragma once

// IWYU pragma: begin_exports
#ifdef __CUDACC__
#include "tegula/tile/arch/cuda/launch.h"
#include "tegula/tile/arch/cuda/tensor_map.h"
#include "tegula/tile/arch/sm80/matrix.h"
#include "tegula/tile/arch/sm80/memory.h"
#include "tegula/tile/arch/sm80/thread.h"
#include "tegula/tile/arch/sm90/barrier.h"
#include "tegula/tile/arch/sm90/cluster.h"
#include "tegula/tile/arch/sm90/tma.h"
#include "tegula/tile/arch/sm90/wgmma.h"
#else
#include "tegula/tile/arch/host/barrier.h"
#include "tegula/tile/arch/host/cluster.h"
#include "tegula/tile/arch/host/launch.h"
#include "tegula/tile/arch/host/matrix.h"
#include "tegula/tile/arch/host/memory.h"
#include "tegula/tile/arch/host/tensor_map.h"
#include "tegula/tile/arch/host/thread.h"
#include "tegula/tile/arch/host/tma.h"
#include "tegula/tile/arch/host/wgmma.h"
#endif
// IWYU pragma: end_exports
