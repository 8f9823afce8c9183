// The passes that sum each block's squared rounding error, in steps. The order of the sums is part of the
// definition: one for each column of a chunk, then folded in halves. Results are written in whole vectors.
#pragma once

#include "blocks.h"
#include "dense.h"
#include "elements.h"

namespace narrowcast {
namespace {

template <class Type, class Coder>
void tile_errors(const Weights& weights, const Element& element, Rounding rounding, Tile tile,
                 const float* inverse_steps, float* errors) {
  const Coder coder(element, rounding);
  auto* values = static_cast<const typename Type::Stored*>(weights.data);
  Chunk sums[kTileBlocks];
  for (size_t i = 0; i < tile.count; ++i) sums[i] = {};
  for_each_run<0>(Grid(weights.grid), tile, [&](Run run) INLINED {
    Chunk sum = sums[run.block];
    const F32 inverse_step = splat(inverse_steps[run.block]);
    for_each_piece<kChunk>(run.count, [&](size_t offset, size_t count) INLINED {
      Chunk chunk = read_chunk<Type>(values + run.value + offset, count);
      for (int part = 0; part < kParts; ++part) {
        F32 residual = coder.residual(Coder::folded(chunk.parts[part] * inverse_step));
        sum.parts[part] += residual * residual;
      }
    });
    sums[run.block] = sum;
  });
  for (size_t start = 0; start < tile.count; start += kLanes) {
    U32 blocks[kLanes];
    for (size_t i = 0; i < kLanes; ++i) {
      Chunk sum = start + i < tile.count ? sums[start + i] : Chunk{};
      for (int span = kParts / 2; span > 0; span /= 2)
        for (int part = 0; part < span; ++part) sum.parts[part] += sum.parts[part + span];
      blocks[i] = U32(sum.parts[0]);
    }
    store(errors + start, fold_each(blocks, [](U32 a, U32 b) INLINED { return U32(F32(a) + F32(b)); }));
  }
}

// A search tries many steps on one flat tile. So the tile is turned once, to one block per lane, and then no
// trial has to widen values or add across lanes.
using Columns = F32[kTileValues / kLanes];

template <class Type, int Width, class Coder>
void tile_columns(const Weights& weights, Tile tile, Columns& columns) {
  auto* values = static_cast<const typename Type::Stored*>(weights.data) + tile.first * Width;
  for (size_t start = 0; start < tile.count; start += kLanes) {
    for (size_t left = 0; left < Width; left += kLanes) {
      U32 square[kLanes];
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i)
        square[i] = U32(Coder::folded(Type::read(values + lesser(start + i, tile.count - 1) * Width + left)));
      transpose(square);
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i) columns[start / kLanes * Width + left + i] = F32(square[i]);
    }
  }
}

template <int Span, class Sum>
INLINE F32 fold_columns(int column, Sum sum) {
  if constexpr (Span == kChunk) return sum(column);
  else return fold_columns<2 * Span>(column, sum) + fold_columns<2 * Span>(column + Span, sum);
}

template <int Width, class Coder>
void column_errors(const Columns& columns, const Element& element, Rounding rounding, Tile tile,
                   const float* inverse_steps, float* errors) {
  const Coder coder(element, rounding);
  for (size_t start = 0; start < tile.count; start += kLanes) {
    const F32 inverse_step = Coder::folded(load<F32>(inverse_steps + start));
    auto square = [&](int column) INLINED {
      F32 residual = coder.residual(columns[start / kLanes * Width + column] * inverse_step);
      return residual * residual;
    };
    store(errors + start, fold_columns<1>(0, [&](int column) INLINED {
            F32 sum = square(column);
            for (int next = column + kChunk; next < Width; next += kChunk) sum += square(next);
            return sum;
          }));
  }
}

}  // namespace
}  // namespace narrowcast
