// What one unit of a code is worth in each block of a row.
#pragma once

#include "readers.h"

namespace narrowcast::linear {
namespace {

constexpr size_t kScalesAhead = 2048;  // bytes

// Fills whole chunks of `out`; what lies past `count` is never used.
template <size_t ItemBytes, class Widen>
INLINE void widen_run(const uint8_t* from, size_t count, float* out, Widen widen) {
  auto chunk = [&](const uint8_t* items, float* to) INLINED {
    for (int part = 0; part < kParts; ++part) store(to + part * kLanes, widen(items, part));
  };
  size_t done = 0;
  for (; done + 4 * kChunk <= count; done += 4 * kChunk) {
    for (size_t line = 0; line < ItemBytes; ++line) prefetch(from + done * ItemBytes, kScalesAhead + 64 * line);
#pragma GCC unroll 4
    for (size_t own = done; own < done + 4 * kChunk; own += kChunk) chunk(from + own * ItemBytes, out + own);
  }
  for (; done + kChunk <= count; done += kChunk) chunk(from + done * ItemBytes, out + done);
  if (done < count)
    chunk(Tail<kChunk * ItemBytes>(from + done * ItemBytes, (count - done) * ItemBytes).bytes, out + done);
}

template <class Finish>
INLINE void widen_scales(const Packed& weights, const uint8_t* scales, size_t first, size_t count, float* steps,
                         Finish finish) {
  if (weights.scale_type == Scale::ue8m0) {
    widen_run<1>(scales + first, count, steps, [&](const uint8_t* items, int part) INLINED {
      I32 bits = I32(widen_part(load<Bytes>(items), part) << 23);
      return finish(F32(greater(bits, I32(splat(0x1p-127f)))));
    });
  } else if (weights.scale_type == Scale::e4m3) {
    const Element e4m3{8, false, 3, 7, -448, 448, 0x7e, -1, -1};
#if defined(__AVX2__)
    const E4M3Reader reader(e4m3);
#else
    const FloatReader<8> reader(e4m3);
#endif
    widen_run<1>(scales + first, count, steps, [&](const uint8_t* items, int part) INLINED {
      return finish(reader.in_order(load<Bytes>(items), part) * reader.kGain);
    });
  } else if (weights.scale_type == Scale::uint8) {
    widen_run<1>(scales + first, count, steps, [&](const uint8_t* items, int part) INLINED {
      return finish(to_float(I32(widen_part(load<Bytes>(items), part))));
    });
  } else if (weights.scale_type == Scale::int8) {
    widen_run<1>(scales + first, count, steps, [&](const uint8_t* items, int part) INLINED {
      return finish(to_float((I32(widen_part(load<Bytes>(items), part)) ^ 128) - 128));
    });
  } else {
    with_dense(Dense(weights.scale_type), [&](auto type) INLINED {
      using Stored = typename decltype(type)::Stored;
      widen_run<sizeof(Stored)>(
          scales + first * sizeof(Stored), count, steps, [&](const uint8_t* items, int part) INLINED {
            return finish(type.read(reinterpret_cast<const Stored*>(items) + part * kLanes));
          });
    });
  }
}

// Scales, or minima, times the outer ones of their row.
INLINE void widen_nested(const Packed& weights, const uint8_t* scales, const float* outers, size_t row,
                         size_t count, float gain, float* steps) {
  const size_t across = weights.grid.across, shift = __builtin_ctzll(weights.outer_span), group = kLanes << shift;
  const U32 shifts = splat_bits(shift);
  outers += row * (((across - 1) >> shift) + 1);
  for (size_t first = 0; first < count; first += group, outers += kLanes) {
    prefetch(outers, kScalesAhead / 2);
    const size_t left = lesser(group, count - first);
    const F32 table = load<F32>(Tail<sizeof(F32)>(outers, (((left - 1) >> shift) + 1) * sizeof *outers).bytes) * gain;
    U32 blocks = counting(0);
    widen_scales(weights, scales, row * across + first, left, steps + first, [&](F32 scale) INLINED {
      const F32 outer = pick(table, shift_right(blocks, shifts));
      blocks += kLanes;
      return scale * outer;
    });
  }
}

// Then the scales of consecutive rows lie as they are to lie in the scratch, which saves the work of starting each.
INLINE bool rows_are_one_run(const Packed& weights) {
  const size_t across = weights.grid.across;
  return weights.grid.block_rows == 1 && across == scratch_run(across) &&
         across % greater<size_t>(weights.outer_span, 1) == 0;
}

// The same float32 values as QuantizedTensor.steps, times `Gain`. `offsets` gets the zero points, or the minima.
// Several `rows` must be what `rows_are_one_run` allows.
template <int Gain>
void row_steps(const Packed& weights, size_t row, size_t rows, float* steps, float* offsets) {
  constexpr float gain = Gain;
  const Grid& grid = weights.grid;
  const size_t first = (grid.block_rows == 1 ? row : row / grid.block_rows) * grid.across, count = rows * grid.across;
  const float outer = weights.outer && !weights.outer_span ? *weights.outer : 1;
  if (weights.outer_span)
    widen_nested(weights, weights.scales, weights.outer, row, count, gain, steps);
  else if (weights.outer_divides)
    widen_scales(weights, weights.scales, first, count, steps, [=](F32 scale) INLINED { return scale / outer * gain; });
  else
    widen_scales(weights, weights.scales, first, count, steps, [=](F32 scale) INLINED { return scale * outer * gain; });

  if (weights.minima && weights.outer_span)
    widen_nested(weights, weights.minima, weights.outer_minima, row, count, 1, offsets);
  else if (weights.minima)
    widen_scales(weights, weights.minima, first, count, offsets, [](F32 minimum) INLINED { return minimum; });
  if (weights.zero_points)
    widen_run<1>(reinterpret_cast<const uint8_t*>(weights.zero_points) + first, count, offsets,
                 [&](const uint8_t* items, int part) INLINED {
                   return SignedByte(weights.element)(widen_part(load<Bytes>(items), part));
                 });
}

}  // namespace
}  // namespace narrowcast::linear
