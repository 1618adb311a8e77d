// The front's checks of a sparse call.
#pragma once

#include "tegula/mla.h"

#include "mla/problem.h"
#include "mla/rows.h"

namespace tegula::mla {

/// Refuses the arguments that belong to the other kind of call, sparse or dense.
void check_kind(const MlaDecode& call);

/// Reads a sparse call's lists of keys and second pool. The queries and the first pool have been read.
void read_lists(const MlaDecode& call, const Checker& check, const QueryAxes& axes, Problem& problem);

}  // namespace tegula::mla
