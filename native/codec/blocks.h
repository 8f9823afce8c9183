// Walking the blocks of a matrix, a chunk at a time.
#pragma once

#include "kernels.h"
#include "packing.h"

namespace narrowcast {
namespace {

// A run of consecutive blocks, small enough to stay in cache between passes.
struct Tile {
  size_t first, count;
};

constexpr size_t kTileBlocks = 128, kTileValues = 16384;

template <class Visit>
INLINE void for_each_tile(const Grid& grid, Visit visit) {
  size_t blocks = greater<size_t>(1, lesser(kTileBlocks, kTileValues / (grid.block_rows * grid.block_cols)));
  for (size_t first = 0; first < grid.count; first += blocks) visit(Tile{first, lesser(blocks, grid.count - first)});
}

// Calls visit(value index, code byte index, count). A non-zero Width promises whole 1 x Width blocks, which
// makes the matrix one flat run of them.
template <int Width, int Bits = 8, class Visit>
INLINE void for_each_chunk(const Grid& grid, size_t block, Visit visit) {
  if constexpr (Width != 0) {
    for (size_t col = 0; col < Width; col += kChunk)
      visit(block * Width + col, block * (Width * Bits / 8) + col * Bits / 8, size_t{kChunk});
  } else {
    size_t top = block / grid.across * grid.block_rows, left = block % grid.across * grid.block_cols;
    size_t bottom = lesser(top + grid.block_rows, grid.rows), width = lesser(grid.block_cols, grid.cols - left);
    for (size_t row = top; row < bottom; ++row) {
      size_t value = row * grid.cols + left, byte = row * packed_bytes<Bits>(grid.cols) + left * Bits / 8;
      size_t end = value + width;
      for (; value + kChunk <= end; value += kChunk, byte += kChunk * Bits / 8) visit(value, byte, size_t{kChunk});
      if (value < end) visit(value, byte, end - value);
    }
  }
}

template <class Visit>
INLINE auto with_width(const Grid& grid, Visit visit) {
  size_t width = grid.block_rows == 1 && grid.cols % grid.block_cols == 0 ? grid.block_cols : 0;
  return width == 16 ? visit(Constant<16>{}) : width == 32 ? visit(Constant<32>{}) : visit(Constant<0>{});
}

// Folds what `measure` makes of each chunk into one number per block. `out` is written in whole vectors.
template <int Width, class Measure, class Fold>
INLINE void fold_blocks(const Grid& grid, Tile tile, void* out, Measure measure, Fold fold) {
  auto fold_block = [&](size_t index) INLINED {
    U32 partial[kParts] = {};
    bool first = Width != 0;  // where it is known at compile time, the first fold is saved
    for_each_chunk<Width>(grid, tile.first + index, [&](size_t value, size_t, size_t count) INLINED {
      U32 measured[kParts];
      measure(index, value, count, measured);
      for (int part = 0; part < kParts; ++part)
        partial[part] = first ? measured[part] : fold(partial[part], measured[part]);
      first = false;
    });
    for (int span = kParts / 2; span > 0; span /= 2)
      for (int part = 0; part < span; ++part) partial[part] = fold(partial[part], partial[part + span]);
    return partial[0];
  };
  for (size_t start = 0; start < tile.count; start += kLanes) {
    U32 blocks[kLanes];
    if (Width != 0 && start + kLanes <= tile.count) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) blocks[i] = fold_block(start + i);
      store(static_cast<uint32_t*>(out) + start, fold_each(blocks, fold));
    } else {
      for (int i = 0; i < kLanes; ++i) blocks[i] = start + i < tile.count ? fold_block(start + i) : U32{};
      store(static_cast<uint32_t*>(out) + start, fold_each(blocks, fold));
    }
  }
}

}  // namespace
}  // namespace narrowcast
