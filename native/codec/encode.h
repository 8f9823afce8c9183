// The pass that divides by each block's step, rounds and packs.
#pragma once

#include "blocks.h"
#include "dense.h"
#include "elements.h"

namespace narrowcast {
namespace {

template <class Type, int Width, class Coder, int Bits>
void tile_encode(const Weights& weights, const Element& element, Rounding rounding, Tile tile, const float* steps,
                 uint8_t* codes) {
  using Stored = typename Type::Stored;
  constexpr size_t kValues = 2 * kLanes;
  const Grid grid = weights.grid;
  const Coder coder(element, rounding);
  auto* values = static_cast<const Stored*>(weights.data);
  // The next tile is fetched while this one computes; its first pass would otherwise only wait.
  const size_t tile_width = tile.count * grid.block_cols;
  const uintptr_t ahead = sizeof(Stored) * (grid.block_rows == 1 || tile_width < grid.cols
                                                ? lesser(tile_width, 2 * kTileValues)
                                                : grid.block_rows * grid.cols);

  auto encode = [&](const Stored* from, F32 step, uint8_t* to) INLINED {
    prefetch(from, ahead);
    Pairs pairs = read_pairs<Type>(from);
    pack<Bits>(to, coder.code(pairs.even / step), coder.code(pairs.odd / step));
  };
  // The bits after the last code are zero.
  auto encode_few = [&](const Stored* from, F32 step, uint8_t* to, size_t count) {
    Stored padded[kValues] = {};
    uint8_t packed[kValues];
    std::memcpy(padded, from, count * sizeof *from);
    encode(padded, step, packed);
    if (count * Bits % 8) packed[count * Bits / 8] &= (1 << count * Bits % 8) - 1;
    std::memcpy(to, packed, packed_bytes<Bits>(count));
  };

  if constexpr (Width == kValues / 2) {
    const Stored* from = values + tile.first * Width;
    uint8_t* to = codes + tile.first * packed_bytes<Bits>(Width);
    size_t block = 0;
    for (; block + 2 <= tile.count; block += 2, from += kValues, to += packed_bytes<Bits>(kValues)) {
      U32 both = shuffle<Halves<kLanes / 2, false>>(U32(splat(steps[block])), U32(splat(steps[block + 1])));
      encode(from, F32(both), to);
    }
    if (block < tile.count) encode_few(from, splat(steps[block]), to, Width);
  } else {
    for_each_run<Width, Bits>(grid, tile, [&](Run run) INLINED {
      const F32 step = splat(steps[run.block]);
      for_each_piece<kValues>(run.count, [&](size_t offset, size_t count) INLINED {
        uint8_t* to = codes + run.byte + offset / 8 * Bits;
        if (count == kValues) encode(values + run.value + offset, step, to);
        else encode_few(values + run.value + offset, step, to, count);
      });
    });
  }
}

}  // namespace
}  // namespace narrowcast
