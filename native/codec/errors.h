// The passes that sum each block's squared rounding error, in steps, and so choose among scales. The order of the
// sums is part of the definition: one for each column of a chunk, then folded in halves.
#pragma once

#include "blocks.h"
#include "columns.h"
#include "dense.h"

namespace narrowcast {
namespace {

// `errors` is written in whole vectors.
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

template <int Span, class Sum>
INLINE F32 fold_columns(int column, Sum sum) {
  if constexpr (Span == kChunk) return sum(column);
  else return fold_columns<2 * Span>(column, sum) + fold_columns<2 * Span>(column + Span, sum);
}

// Flat blocks are turned once, to one in each lane, so that no trial has to widen values or add across lanes.
template <class Type, int Width, class Coder>
void flat_search(const Weights& weights, const Element& element, Rounding rounding, Tile tile, const Scales& given,
                 Choice* choices) {
  const Coder coder(element, rounding);
  const Scales scales = given;
  const size_t last = scales.search.offset_count - 1;
  auto* values = static_cast<const typename Type::Stored*>(weights.data) + tile.first * Width;
  for (size_t start = 0; start < tile.count; start += kLanes) {
    Choice choice = choices[start / kLanes];
    Columns<Coder, Width> columns(coder, scales, choice.key);
    for (size_t left = 0; left < Width; left += kLanes) {
      U32 square[kLanes];
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i)
        square[i] = U32(Type::read(values + lesser(start + i, tile.count - 1) * Width + left));
      transpose(square);
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i) columns.set(left + i, F32(square[i]));
    }

    for (size_t value = 0; value < kLanes * Width; value += 64 / sizeof *values)
      prefetch(values + start * Width + value, tile.count * Width * sizeof *values);

    Trial next = choice.trial(scales, 0);
    for (size_t i = 0; i <= last; ++i) {
      // The next trial's divisions run beside this one's sums.
      const Trial trial = next;
      if (i < last) next = choice.trial(scales, i + 1);
      if (!columns.can_win(trial, choice)) continue;
      choice.consider(trial, columns.over_residuals(coder, trial.inverse_step, [&](auto residual) INLINED {
        return fold_columns<1>(0, [&](int column) INLINED {
          F32 sum = squared(residual(column));
          for (int other = column + kChunk; other < Width; other += kChunk) sum += squared(residual(other));
          return sum;
        });
      }));
    }
    choices[start / kLanes] = choice;
  }
}

template <class Type, class Coder>
void tile_search(const Weights& weights, const Element& element, Rounding rounding, Tile tile, const Scales& scales,
                 Choice* choices) {
  const size_t vectors = (tile.count + kLanes - 1) / kLanes;
  Trial trials[kTileBlocks / kLanes];
  float inverse_steps[kTileBlocks] = {}, errors[kTileBlocks];
  for (size_t i = 0; i < scales.search.offset_count; ++i) {
    for (size_t v = 0; v < vectors; ++v) {
      trials[v] = choices[v].trial(scales, i);
      store(inverse_steps + v * kLanes, trials[v].inverse_step);
    }
    tile_errors<Type, Coder>(weights, element, rounding, tile, inverse_steps, errors);
    for (size_t v = 0; v < vectors; ++v) choices[v].consider(trials[v], load<F32>(errors + v * kLanes));
  }
}

}  // namespace
}  // namespace narrowcast
