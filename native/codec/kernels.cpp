// The kernels, compiled once per instruction set. Each pass over a tile is specialised on its own and called
// through a pointer, which keeps the number of instances a sum and not a product.
#include "kernels.h"

#include "encode.h"
#include "errors.h"
#include "extremes.h"

namespace narrowcast {
namespace {

auto extremes_for(const Weights& weights, bool with_sign) {
  return with_dense(weights.type, [&](auto type) {
    return with_width(weights.grid, [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      return with_sign ? &tile_extremes<decltype(type), kWidth, true> : &tile_extremes<decltype(type), kWidth, false>;
    });
  });
}

struct Passes {
  decltype(&tile_encode<Float32, 0, FloatCoder<false>, 8>) encode;
  decltype(&tile_errors<Float32, FloatCoder<false>>) errors;
  decltype(&tile_search<Float32, FloatCoder<false>>) search;
};

Passes passes_for(const Weights& weights, const Element& element, Rounding rounding) {
  return with_dense(weights.type, [&](auto type) {
    return with_width(weights.grid, [&](auto width) {
      return with_coder(element, rounding, [&](auto coder) {
        return with_bits(element.bits, [&](auto bits) {
          using Type = decltype(type);
          using Coder = decltype(coder);
          constexpr int kWidth = decltype(width)::value, kBits = decltype(bits)::value;
          Passes passes{tile_encode<Type, kWidth, Coder, kBits>, tile_errors<Type, Coder>, tile_search<Type, Coder>};
          if constexpr (kWidth != 0) passes.search = flat_search<Type, kWidth, Coder>;
          return passes;
        });
      });
    });
  });
}

void maxima(const Weights& weights, float* out) {
  auto extremes = extremes_for(weights, false);
  for_each_tile(weights.grid, [&](Tile tile) {
    uint32_t keys[kTileBlocks];
    extremes(weights, tile, keys);
    for (size_t i = 0; i < tile.count; ++i) store(out + tile.first + i, keys[i] >> 1);
  });
}

void errors(const Weights& weights, const Element& element, Rounding rounding, const float* steps, float* out) {
  const Passes passes = passes_for(weights, element, rounding);
  for_each_tile(weights.grid, [&](Tile tile) {
    float inverse_steps[kTileBlocks], found[kTileBlocks];
    for (size_t i = 0; i < tile.count; ++i) inverse_steps[i] = 1 / steps[tile.first + i];
    passes.errors(weights, element, rounding, tile, inverse_steps, found);
    std::memcpy(out + tile.first, found, tile.count * sizeof *out);
  });
}

void encode(const Weights& weights, const Element& element, Rounding rounding, const float* steps, uint8_t* codes) {
  const Passes passes = passes_for(weights, element, rounding);
  for_each_tile(weights.grid,
                [&](Tile tile) { passes.encode(weights, element, rounding, tile, steps + tile.first, codes); });
}

float quantize(const Weights& weights, const Element& element, Rounding rounding, const ScaleSearch& search,
               uint8_t* codes, uint8_t* stored_scales) {
  const Passes passes = passes_for(weights, element, rounding);
  const auto extremes = extremes_for(weights, search.follows_sign);
  const Scales scales{search};
  U32 largest_key = {};
  for_each_tile(weights.grid, [&](Tile tile) {
    const size_t vectors = (tile.count + kLanes - 1) / kLanes;
    alignas(64) uint32_t keys[kTileBlocks], scale_codes[kTileBlocks];
    alignas(64) float steps[kTileBlocks];
    Choice choices[kTileBlocks / kLanes];

    extremes(weights, tile, keys);
    for (size_t v = 0; v < vectors; ++v) {
      choices[v] = Choice::of(scales, load<U32>(keys + v * kLanes));
      largest_key = greater(largest_key, choices[v].key);
    }
    if (search.offset_count) passes.search(weights, element, rounding, tile, scales, choices);
    for (size_t v = 0; v < vectors; ++v) {
      F32 scale = scales.with_sign(choices[v].best, choices[v].key);
      store(steps + v * kLanes, scales.step(scale));
      store(scale_codes + v * kLanes, scales.code(scale));
    }
    passes.encode(weights, element, rounding, tile, steps, codes);

    uint8_t* to = stored_scales + tile.first * search.bytes;
    if (search.bytes == 1) store_scale_codes<uint8_t>(to, scale_codes, tile.count);
    else if (search.bytes == 2) store_scale_codes<uint16_t>(to, scale_codes, tile.count);
    else store_scale_codes<uint32_t>(to, scale_codes, tile.count);
  });
  return largest_magnitude(largest_key >> 1);
}

// The quotient of a maximum may be one bit above the element's range, and must not cost its block an exponent.
template <class Type>
void divide_row(const Weights& row, const float* divisors, float limit, float* out) {
  auto* values = static_cast<const typename Type::Stored*>(row.data);
  const Grid grid = row.grid;
  for_each_run<0>(grid, Tile{0, grid.count}, [&](Run run) INLINED {
    const F32 divisor = splat(divisors[run.block]);
    for_each_piece<kChunk>(run.count, [&](size_t offset, size_t count) INLINED {
      prefetch(values + run.value + offset, grid.cols * sizeof *values);
      Chunk chunk = read_chunk<Type>(values + run.value + offset, count);
      for (F32& part : chunk.parts) part = clamp(part / divisor, splat(-limit), splat(limit));
      write_chunk<Float32>(out + run.value + offset, count, chunk);
    });
  });
}

// A row at a time, so that its quotients never leave the cache.
float quantize_nested(const Weights& weights, const Element& element, Rounding rounding, const ScaleSearch& search,
                      const OuterScales& outer, uint8_t* codes, uint8_t* scales) {
  const Grid grid = weights.grid, wide = grid_of(1, grid.cols, 1, outer.width);
  const Weights quotients{outer.row_buffer, Dense::float32, grid_of(1, grid.cols, 1, grid.block_cols)};
  const auto divide = with_dense(weights.type, [](auto type) { return &divide_row<decltype(type)>; });
  const size_t row_bytes = grid.cols * (weights.type == Dense::float32 ? 4 : 2);
  uint32_t largest = 0;
  for (size_t row = 0; row < grid.rows; ++row) {
    const Weights values{static_cast<const uint8_t*>(weights.data) + row * row_bytes, weights.type, wide};
    float* divisors = outer.scales + row * wide.across;
    maxima(values, divisors);
    for (float* size = divisors; size < divisors + wide.across; ++size) {
      largest = greater(largest, load<uint32_t>(size));
      *size = *size == 0 ? 1 : greater(*size / element.highest, outer.smallest);
    }
    divide(values, divisors, element.highest, outer.row_buffer);
    quantize(quotients, element, rounding, search, codes + row * ((grid.cols * element.bits + 7) / 8),
             scales + row * grid.across * search.bytes);
  }
  return load<float>(&largest);
}

template <class Type, int Width, int Bits, class Decoder>
float decode_blocks(const Grid grid, const Decoder decoder, const uint8_t* codes, const float* steps,
                    const int8_t* zero_points, const float* minima, void* out) {
  const I32 lane = [] {
    I32 index;
    for (int i = 0; i < kLanes; ++i) index[i] = i;
    return index;
  }();
  auto* values = static_cast<typename Type::Stored*>(out);
  I32 largest = {};
  for_each_run<Width, Bits>(grid, Tile{0, grid.count}, [&](Run run) INLINED {
    const float step = steps[run.block], zero = zero_points ? zero_points[run.block] : 0;
    const float minimum = minima ? minima[run.block] : 0;
    for_each_piece<kChunk>(run.count, [&](size_t offset, size_t count) INLINED {
      Bytes bytes = read_codes<Bits>(codes + run.byte + offset / 8 * Bits, count);
      Chunk chunk;
      for (int part = 0; part < kParts; ++part) {
        chunk.parts[part] = (decoder.value(widen_part(bytes, part)) - zero) * step - minimum;
        I32 size = I32(magnitude(chunk.parts[part]));
        largest = greater(largest, count == kChunk ? size : size & (lane + part * kLanes < int(count)));
      }
      write_chunk<Type>(values + run.value + offset, count, chunk);
    });
  });
  return largest_magnitude(U32(largest));
}

float decode(const Grid& grid, const Element& element, const uint8_t* codes, const float* steps,
             const int8_t* zero_points, const float* minima, Dense dense, void* out) {
  return with_dense(dense, [&](auto type) {
    return with_width(grid, [&](auto width) {
      return with_decoder(element, [&](auto bits, auto decoder) {
        constexpr int kWidth = decltype(width)::value, kBits = decltype(bits)::value;
        return decode_blocks<decltype(type), kWidth, kBits>(grid, decoder, codes, steps, zero_points, minima, out);
      });
    });
  });
}

}  // namespace

const Kernels NARROWCAST_TARGET = {maxima, errors, encode, quantize, quantize_nested, decode};

}  // namespace narrowcast
