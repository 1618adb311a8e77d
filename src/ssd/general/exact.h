// Factors of products with all of float32's bits and range.
#pragma once

#include "ssd/strands/block.h"
#include "ssd/terms.h"

namespace tegula::ssd::general {

using namespace by_strands;  // NOLINT(google-build-using-namespace)

constexpr int exact_terms = 3;

template <int Rows>
using Exact = Terms<exact_terms, Rows, square>;

/// One block of a shared tile, whose terms each lie so far `down` and to the `right` of the one before.
template <class Kept>
TEGULA_DEVICE Exact<square> load_exact(const Kept& tile, int row, int column, int down, int right) {
  Exact<square> block;
  TEGULA_UNROLL
  for (int i = 0; i < exact_terms; ++i) tile.load(block.terms[i], row + i * down, column + i * right);
  return block;
}

}  // namespace tegula::ssd::general
