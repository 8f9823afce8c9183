// The pass that finds each block's extreme value. It compares values as they are stored, without widening them.
#pragma once

#include "blocks.h"
#include "dense.h"
#include "scales.h"

namespace narrowcast {
namespace {

// Without `Signed`, keys have no sign, which saves two operations in three.
template <class Type, bool Signed>
struct Keys {
  using Stored = typename Type::Stored;
  static constexpr bool kWide = sizeof(Stored) == 4;
  static constexpr size_t kPerVector = sizeof(U32) / sizeof(Stored);
  using Lanes = std::conditional_t<kWide, U32, HalfLanes>;

  static INLINE U32 of(U32 stored) {
    Lanes bits = Lanes(stored);
    return U32(Signed ? bits << 1 | bits >> (8 * sizeof(Stored) - 1) : bits + bits);
  }

  static INLINE U32 read(const Stored* from, size_t count) {
    U32 stored = {};
    std::memcpy(&stored, from, count * sizeof *from);
    return of(stored);
  }

  static INLINE U32 larger(U32 a, U32 b) { return U32(greater(Lanes(a), Lanes(b))); }

  // One float32 key for each 32-bit lane.
  static INLINE U32 widened(U32 keys) {
    if constexpr (kWide) {
      return keys;
    } else {
      keys = greater(keys & 0xffff, keys >> 16);
      U16 stored = narrow(keys >> 1 | (keys & 1) << 15);
      return extreme_key(Type::read(reinterpret_cast<const Stored*>(&stored)));
    }
  }
};

// `out` is written in whole vectors.
template <class Type, int Width, bool Signed>
void tile_extremes(const Weights& weights, Tile tile, uint32_t* out) {
  using Key = Keys<Type, Signed>;
  auto* values = static_cast<const typename Type::Stored*>(weights.data);
  auto larger = [](U32 a, U32 b) INLINED { return Key::larger(a, b); };
  auto over = [&](U32 found, size_t first, size_t count) INLINED {
    for_each_piece<Key::kPerVector>(count, [&](size_t offset, size_t length) INLINED {
      found = larger(found, Key::read(values + first + offset, length));
    });
    return found;
  };

  if (Width != 0 && tile.count % kLanes == 0) {
    for (size_t start = 0; start < tile.count; start += kLanes) {
      const size_t first = (tile.first + start) * Width;
      U32 blocks[kLanes];
      if constexpr (Width == Key::kPerVector / 2) {
        // Two blocks share a vector, which stands for the first fold.
#pragma GCC unroll 16
        for (int i = 0; i < kLanes / 2; ++i)
          blocks[i] = Key::of(load_halves(values + first + i * Width, values + first + (i + kLanes / 2) * Width));
        store(out + start, Key::widened(fold_each<kLanes / 4>(blocks, larger)));
      } else {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) blocks[i] = over(U32{}, first + i * Width, Width);
        store(out + start, Key::widened(fold_each(blocks, larger)));
      }
    }
    return;
  }

  U32 found[kTileBlocks / kLanes][kLanes];
  const size_t vectors = (tile.count + kLanes - 1) / kLanes;
  for (size_t i = 0; i < vectors * kLanes; ++i) found[i / kLanes][i % kLanes] = U32{};
  for_each_run<Width>(Grid(weights.grid), tile, [&](Run run) INLINED {
    U32& block = found[run.block / kLanes][run.block % kLanes];
    block = over(block, run.value, run.count);
  });
  for (size_t v = 0; v < vectors; ++v) store(out + v * kLanes, Key::widened(fold_each(found[v], larger)));
}

}  // namespace
}  // namespace narrowcast
