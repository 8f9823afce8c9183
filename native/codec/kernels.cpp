// The kernels, compiled once per instruction set. Each pass over a tile is specialised on its own and called
// through a pointer, which keeps the number of instances a sum and not a product.
#include "kernels.h"

#include "blocks.h"
#include "dense.h"
#include "elements.h"
#include "packing.h"
#include "scales.h"

namespace narrowcast {
namespace {

template <class Type, int Width>
void tile_extremes(const Weights& weights, Tile tile, uint32_t* keys) {
  const Grid grid = weights.grid;
  auto* values = static_cast<const typename Type::Stored*>(weights.data);
  auto measure = [&](size_t, size_t value, size_t count, U32* out) INLINED {
    Chunk chunk = read_chunk<Type>(values + value, count);
    for (int part = 0; part < kParts; ++part) out[part] = extreme_key(chunk.parts[part]);
  };
  fold_blocks<Width>(grid, tile, keys, measure, [](U32 a, U32 b) INLINED { return greater(a, b); });
}

// Squared error of each block, in steps.
template <class Type, int Width, class Coder>
void tile_errors(const Weights& weights, const Element& element, Rounding rounding, Tile tile,
                 const float* inverse_steps, float* errors) {
  const Grid grid = weights.grid;
  const Coder coder(element, rounding);
  auto* values = static_cast<const typename Type::Stored*>(weights.data);
  auto measure = [&](size_t block, size_t value, size_t count, U32* out) INLINED {
    Chunk chunk = read_chunk<Type>(values + value, count);
    for (int part = 0; part < kParts; ++part) {
      F32 residual = coder.residual(chunk.parts[part] * inverse_steps[block]);
      out[part] = U32(residual * residual);
    }
  };
  fold_blocks<Width>(grid, tile, errors, measure, [](U32 a, U32 b) INLINED { return U32(F32(a) + F32(b)); });
}

template <class Type, int Width, class Coder, int Bits>
void tile_encode(const Weights& weights, const Element& element, Rounding rounding, Tile tile, const float* steps,
                 uint8_t* codes) {
  const Grid grid = weights.grid;
  const Coder coder(element, rounding);
  auto* values = static_cast<const typename Type::Stored*>(weights.data);
  // The next tile is fetched while this one computes; its first pass would otherwise only wait.
  const uintptr_t ahead = tile.count * grid.block_cols * sizeof *values;
  for (size_t block = 0; block < tile.count; ++block) {
    const F32 step = splat(steps[block]);
    for_each_chunk<Width, Bits>(grid, tile.first + block, [&](size_t value, size_t byte, size_t count) INLINED {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(values + value) + ahead), 0, 2);
      Chunk chunk = read_chunk<Type>(values + value, count);
      U32 parts[kParts];
      for (int part = 0; part < kParts; ++part) parts[part] = coder.code(chunk.parts[part] / step);
      write_codes<Bits>(codes + byte, count, narrow_parts(parts));
    });
  }
}

struct Passes {
  decltype(&tile_extremes<Float32, 0>) extremes;
  decltype(&tile_errors<Float32, 0, FloatCoder<false>>) errors;
  decltype(&tile_encode<Float32, 0, FloatCoder<false>, 8>) encode;
};

Passes passes_for(const Weights& weights, const Element& element, Rounding rounding) {
  return with_dense(weights.type, [&](auto type) {
    return with_width(weights.grid, [&](auto width) {
      return with_coder(element, rounding, [&](auto coder) {
        return with_bits(element.bits, [&](auto bits) {
          using Type = decltype(type);
          using Coder = decltype(coder);
          constexpr int kWidth = decltype(width)::value, kBits = decltype(bits)::value;
          return Passes{tile_extremes<Type, kWidth>, tile_errors<Type, kWidth, Coder>,
                        tile_encode<Type, kWidth, Coder, kBits>};
        });
      });
    });
  });
}

void maxima(const Weights& weights, float* out) {
  auto extremes = with_dense(weights.type, [&](auto type) {
    return with_width(weights.grid, [](auto width) { return &tile_extremes<decltype(type), decltype(width)::value>; });
  });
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
  constexpr size_t kVectors = kTileBlocks / kLanes;
  const Passes passes = passes_for(weights, element, rounding);
  const Scales scales{search};
  U32 largest_key = {};
  for_each_tile(weights.grid, [&](Tile tile) {
    const size_t vectors = (tile.count + kLanes - 1) / kLanes;
    alignas(64) uint32_t keys[kTileBlocks], scale_codes[kTileBlocks];
    alignas(64) float steps[kTileBlocks], found[kTileBlocks];
    F32 plain[kVectors], best[kVectors], least_error[kVectors], candidate[kVectors];
    auto key = [&](size_t v) { return load<U32>(keys + v * kLanes); };

    passes.extremes(weights, tile, keys);
    for (size_t v = 0; v < vectors; ++v) {
      largest_key = greater(largest_key, key(v));
      best[v] = plain[v] = scales.plain(key(v));
      least_error[v] = F32(splat_bits(kExponent));
    }
    for (size_t i = 0; i < search.offset_count; ++i) {
      for (size_t v = 0; v < vectors; ++v) {
        candidate[v] = scales.neighbour(plain[v], search.offsets[i]);
        store(steps + v * kLanes, 1 / scales.step(scales.with_sign(candidate[v], key(v))));
      }
      passes.errors(weights, element, rounding, tile, steps, found);
      for (size_t v = 0; v < vectors; ++v) {
        F32 ratio = candidate[v] / plain[v];
        F32 error = load<F32>(found + v * kLanes) * (ratio * ratio);
        best[v] = error < least_error[v] ? candidate[v] : best[v];
        least_error[v] = error < least_error[v] ? error : least_error[v];
      }
    }
    for (size_t v = 0; v < vectors; ++v) {
      F32 scale = scales.with_sign(best[v], key(v));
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

template <class Type, int Width, int Bits, class Decoder>
float decode_blocks(const Grid grid, const Decoder decoder, const uint8_t* codes, const float* steps,
                    const int8_t* zero_points, void* out) {
  // Tall blocks are walked a row at a time, so that writes stay sequential.
  const Grid row_grid = {grid.rows, grid.cols, 1, grid.block_cols, grid.across, grid.rows * grid.across};
  const I32 lane = [] {
    I32 index;
    for (int i = 0; i < kLanes; ++i) index[i] = i;
    return index;
  }();
  auto* values = static_cast<typename Type::Stored*>(out);
  I32 largest = {};
  for (size_t row = 0; row < grid.rows; ++row) {
    const size_t band = row / grid.block_rows * grid.across;
    for (size_t column = 0; column < grid.across; ++column) {
      const float step = steps[band + column], zero = zero_points ? zero_points[band + column] : 0;
      auto decode_chunk = [&](size_t value, size_t byte, size_t count) INLINED {
        Bytes bytes = read_codes<Bits>(codes + byte, count);
        Chunk chunk;
        for (int part = 0; part < kParts; ++part) {
          chunk.parts[part] = (decoder.value(widen_part(bytes, part)) - zero) * step;
          I32 size = I32(magnitude(chunk.parts[part]));
          largest = greater(largest, count == kChunk ? size : size & (lane + part * kLanes < int(count)));
        }
        write_chunk<Type>(values + value, count, chunk);
      };
      for_each_chunk<Width, Bits>(row_grid, row * grid.across + column, decode_chunk);
    }
  }
  return largest_magnitude(U32(largest));
}

float decode(const Grid& grid, const Element& element, const uint8_t* codes, const float* steps,
             const int8_t* zero_points, Dense dense, void* out) {
  return with_dense(dense, [&](auto type) {
    return with_width(grid, [&](auto width) {
      return with_bits(element.bits, [&](auto bits) {
        using Type = decltype(type);
        constexpr int kWidth = decltype(width)::value, kBits = decltype(bits)::value;
        if (element.integer)
          return decode_blocks<Type, kWidth, kBits>(grid, IntegerDecoder<kBits>{element}, codes, steps, zero_points, out);
        return decode_blocks<Type, kWidth, kBits>(grid, FloatDecoder<kBits>{element}, codes, steps, zero_points, out);
      });
    });
  });
}

}  // namespace

const Kernels NARROWCAST_TARGET = {maxima, errors, encode, quantize, decode};

}  // namespace narrowcast
