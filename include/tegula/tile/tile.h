// The tile layer, but for a few special headers that docs/tile.md names. The last three here need Hopper.
#pragma once

// IWYU pragma: begin_exports
#include "tegula/tile/bytes.h"
#include "tegula/tile/copy.h"
#include "tegula/tile/fragments.h"
#include "tegula/tile/global.h"
#include "tegula/tile/map.h"
#include "tegula/tile/mma.h"
#include "tegula/tile/narrow.h"
#include "tegula/tile/packet.h"
#include "tegula/tile/registers.h"
#include "tegula/tile/shared.h"
#include "tegula/tile/stash.h"
#include "tegula/tile/team.h"
#include "tegula/tile/transpose.h"
#include "tegula/tile/warp.h"

#if !TEGULA_CDNA
#include "tegula/tile/barrier.h"
#include "tegula/tile/tma.h"
#include "tegula/tile/warpgroup.h"
#endif
// IWYU pragma: end_exports
