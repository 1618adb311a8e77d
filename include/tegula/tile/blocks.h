// Register tiles are loaded, stored and multiplied in blocks of 16 rows by 32 bytes. Each family of GPUs says how.
#pragma once

// IWYU pragma: begin_exports
#include "tegula/tile/arch/lanes.h"

#if TEGULA_CDNA
#include "tegula/tile/cdna/blocks.h"
#else
#include "tegula/tile/nvidia/blocks.h"
#endif
// IWYU pragma: end_exports
