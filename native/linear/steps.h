// What one unit of a code is worth in each block of a row.
#pragma once

#include "readers.h"

namespace narrowcast::linear {
namespace {

// Fills whole chunks of `out`; what lies past `count` is never used.
template <size_t ItemBytes, class Widen>
INLINE void widen_run(const uint8_t* from, size_t count, float* out, Widen widen) {
  auto chunk = [&](const uint8_t* items, float* to) INLINED {
    for (int part = 0; part < kParts; ++part) store(to + part * kLanes, widen(items, part));
  };
  size_t done = 0;
  for (; done + kChunk <= count; done += kChunk) chunk(from + done * ItemBytes, out + done);
  if (done < count) chunk(Tail<kChunk * ItemBytes>(from + done * ItemBytes, (count - done) * ItemBytes).bytes, out + done);
}

template <class Finish>
INLINE void widen_scales(const Packed& weights, const uint8_t* scales, size_t first, float* steps, Finish finish) {
  size_t count = weights.grid.across;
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
  } else if (weights.scale_type >= Scale::uint8) {
    const int lift = weights.scale_type == Scale::int8 ? 128 : 0;
    widen_run<1>(scales + first, count, steps, [&](const uint8_t* items, int part) INLINED {
      return finish(to_float((I32(widen_part(load<Bytes>(items), part)) ^ lift) - lift));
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

INLINE void apply_outers(const Packed& weights, const float* outers, size_t row, float* steps) {
  constexpr size_t kLeastSpan = 8;
  const size_t span = weights.outer_span, across = weights.grid.across;
  outers += row * ((across + span - 1) / span);
  for (size_t block = 0; block < across; ++outers) {
    const float outer = *outers;
    for (const size_t end = lesser(block + span, across); block < end; block += kLeastSpan)
      for (size_t i = 0; i < kLeastSpan; ++i) steps[block + i] *= outer;
  }
}

// The same float32 values as QuantizedTensor.steps, times `gain`. `offsets` gets the zero points, or the minima.
inline void row_steps(const Packed& weights, size_t row, float gain, float* steps, float* offsets) {
  const Grid& grid = weights.grid;
  size_t first = (grid.block_rows == 1 ? row : row / grid.block_rows) * grid.across;
  float outer = weights.outer && !weights.outer_span ? *weights.outer : 1;
  if (weights.outer_divides)
    widen_scales(weights, weights.scales, first, steps, [=](F32 scale) INLINED { return scale / outer * gain; });
  else widen_scales(weights, weights.scales, first, steps, [=](F32 scale) INLINED { return scale * outer * gain; });
  if (weights.outer_span) apply_outers(weights, weights.outer, row, steps);

  if (weights.minima) {
    widen_scales(weights, weights.minima, first, offsets, [](F32 minimum) INLINED { return minimum; });
    if (weights.outer_span) apply_outers(weights, weights.outer_minima, row, offsets);
  }
  if (weights.zero_points)
    widen_run<1>(reinterpret_cast<const uint8_t*>(weights.zero_points) + first, grid.across, offsets,
                 [&](const uint8_t* items, int part) INLINED {
                   return SignedByte(weights.element)(widen_part(load<Bytes>(items), part));
                 });
}

}  // namespace
}  // namespace narrowcast::linear
