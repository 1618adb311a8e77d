// None of these compiles. expect_errors.cmake checks that the compiler gives each message.
#include "tegula/tile/tile.h"

namespace tegula::tile {

template <class T>
T& any();

void impossible() {
  // error: pieces must divide a tile's rows and columns
  (void)TileMap<8, 12, 32, 1, 8>::turns;
  // error: a map needs a tile that is not empty, and a worker
  (void)TileMap<0, 8, 32>::turns;
  // error: a row must be a multiple of 16 bytes
  (void)SharedTile<bf16, 8, 12>::bytes;
  // error: a shared tile's row must be a whole number of panels
  (void)SharedTile<bf16, 8, 32, 128>::bytes;
  // error: a shared tile's rows must be a multiple of 8
  (void)SharedTile<bf16, 12, 64>::bytes;
  // error: a part must fit in its tile
  (void)any<SharedTile<bf16, 8, 64>>().part<16, 64>(0, 0);
  // error: a register tile's rows must be a multiple of 16 for each of its warps
  (void)Accumulator<32, 8, 4>::rows;
  // error: a register tile's columns must be a multiple of 8
  (void)Accumulator<16, 12>::rows;
  // error: a byte operand's columns must be a multiple of 32
  (void)ByteOperand<e4m3, 16, 16>::rows;
  // error: a register tile must fit in its shared tile
  load(any<Operand<bf16, 16, 64>>(), transposed(any<SharedTile<bf16, 16, 64>>()));
  // error: a register tile must have its shared tile's element type
  load(any<Operand<f16, 16, 64>>(), any<SharedTile<bf16, 16, 64>>());
  // error: 4-bit elements must lie in a NibbleTile
  load_converted(any<Operand<bf16, 16, 16>>(), any<SharedTile<i4, 16, 16>>());
  // error: an asynchronous copy moves 4, 8 or 16 bytes a lane
  copy_async<2>({}, nullptr);
  // error: a copy cannot change the size of an element
  load_async<32>(any<SharedTile<bf16, 8, 64>>(), any<Window<float>>(), 0);
  // error: TMA moves at most 256 rows at a time
  (void)sizeof(TmaView<SharedTile<bf16, 512, 64>, 2>);
  // error: a product takes M x K by K x N
  start_product(any<Accumulator<64, 64, 4>>(), any<SharedTile<bf16, 64, 32>>(), any<SharedTile<bf16, 64, 64>>());
  // error: an operand must be spread over the warpgroup
  start_product(any<Accumulator<64, 64, 4>>(), any<Operand<bf16, 64, 64>>(), any<SharedTile<bf16, 64, 64>>());
  // error: the summed axis of a product must be a multiple of 16
  mma(any<Accumulator<16, 16>>(), any<Operand<bf16, 16, 8>>(), any<Operand<bf16, 16, 8>>());
}

}  // namespace tegula::tile
