// Walking the blocks of a matrix in the order of memory.
#pragma once

#include "kernels.h"
#include "packing.h"

namespace narrowcast {
namespace {

// A run of consecutive blocks, small enough to stay in cache between passes.
struct Tile {
  size_t first, count;
};

constexpr size_t kTileBlocks = 128, kTileValues = 4096;
// Tall blocks go side by side until their rows make runs long enough for the hardware to fetch ahead.
constexpr size_t kTallTileWidth = 4096;

template <class Visit>
INLINE void for_each_tile(const Grid& grid, Visit visit) {
  size_t blocks = (grid.block_rows > 1 ? kTallTileWidth : kTileValues) / grid.block_cols;
  blocks = greater<size_t>(1, lesser(kTileBlocks, blocks));
  for (size_t first = 0; first < grid.count; first += blocks) visit(Tile{first, lesser(blocks, grid.count - first)});
}

// One row of one block.
struct Run {
  size_t block;  // within its tile
  size_t value, byte, count;
};

// A non-zero Width promises whole 1 x Width blocks, which makes the matrix one flat row of them.
template <int Width, int Bits = 8, class Visit>
INLINE void for_each_run(const Grid& grid, Tile tile, Visit visit) {
  if constexpr (Width != 0) {
    for (size_t block = 0; block < tile.count; ++block)
      visit(Run{block, (tile.first + block) * Width, (tile.first + block) * (Width * Bits / 8), Width});
  } else {
    size_t top = tile.first / grid.across * grid.block_rows, column = tile.first % grid.across;
    for (size_t done = 0; done < tile.count; top += grid.block_rows, column = 0) {
      const size_t count = lesser(tile.count - done, grid.across - column);
      for (size_t row = top; row < lesser(top + grid.block_rows, grid.rows); ++row) {
        for (size_t i = 0, left = column * grid.block_cols; i < count; ++i, left += grid.block_cols)
          visit(Run{done + i, row * grid.cols + left, row * packed_bytes<Bits>(grid.cols) + left * Bits / 8,
                    lesser(grid.block_cols, grid.cols - left)});
      }
      done += count;
    }
  }
}

// Calls visit(offset, count) for pieces of Size values; the last may be shorter.
template <size_t Size, class Visit>
INLINE void for_each_piece(size_t count, Visit visit) {
  size_t done = 0;
  for (; done + Size <= count; done += Size) visit(done, Size);
  if (done < count) visit(done, count - done);
}

template <class Visit>
INLINE auto with_width(const Grid& grid, Visit visit) {
  size_t width = grid.block_rows == 1 && grid.cols % grid.block_cols == 0 ? grid.block_cols : 0;
  if (width == 16) return visit(Constant<16>{});
  if (width == 32) return visit(Constant<32>{});
  return width == 128 ? visit(Constant<128>{}) : visit(Constant<0>{});
}

}  // namespace
}  // namespace narrowcast
