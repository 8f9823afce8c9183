// Multiplying by packed weights without writing them out, and decoding them for a matrix product. Sums are float32.
#include "multipliers.h"
#include "steps.h"

namespace narrowcast::linear {
namespace {

constexpr size_t kCodesAhead = 1536;  // bytes of each row

INLINE float sum_of(F32 lanes) {
  using Four = float __attribute__((vector_size(16)));
  Four sum = {};
  for (int i = 0; i < kLanes / 4; ++i) sum += load<Four>(reinterpret_cast<const char*>(&lanes) + 16 * i);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Rows times tokens, with every sum in a register. Past the matrix's end its last row is repeated.
template <int Rows, int Tokens, class Multiplier>
INLINE void multiply_tile(const Multiplier multiplier, const Packed& weights, const Product& product, size_t row,
                          size_t token, const float* steps, float* sums) {
  constexpr size_t kFloats = kLanes * Multiplier::kVectors,
                   kBytes = kLanes * Multiplier::kPerLane * Multiplier::kBits / 8;
  const size_t run = scratch_run(weights.grid.across), token_size = product.strides * kFloats;
  const uint8_t* codes[Rows];
  for (int r = 0; r < Rows; ++r) codes[r] = weights.codes + lesser(row + r, weights.grid.rows - 1) * weights.row_bytes;
  F32 totals[Rows][Tokens] = {};

  auto add = [&](size_t stride, auto read) INLINED {
    const float* inputs = product.inputs + token * token_size + stride * kFloats;
    const float* first = steps + product.first_block[stride];
    const U32 blocks = load<U32>(product.lane_block + stride * kLanes);
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const auto decoded = multiplier.decode(read(codes[r] + stride * kBytes));
      const F32 step = pick(load<F32>(first + r * run), blocks);
#pragma GCC unroll 4
      for (int t = 0; t < Tokens; ++t)
        totals[r][t] = multiply_add(multiplier.dot(decoded, inputs + t * token_size), step, totals[r][t]);
    }
  };

  const size_t whole = weights.row_bytes / kBytes;
  // Rows are too short for the processor to see streams in them. Past its end, a row goes on in the next tile's.
  const size_t lead = lesser(kCodesAhead, weights.row_bytes);
  for (size_t stride = 0; stride < whole; ++stride) {
    const size_t ahead =
        lead + (stride * kBytes + lead < weights.row_bytes ? 0 : (kRowsAtOnce - 1) * weights.row_bytes);
    add(stride, [&](const uint8_t* from) INLINED {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead));
      return multiplier.read(from);
    });
  }
  if (whole < product.strides)
    add(whole, [&](const uint8_t* from) INLINED {
      return multiplier.read(Tail<kBytes>(from, weights.row_bytes - whole * kBytes).bytes);
    });

  // A block's minimum, or its zero point, counts once for the sum of its inputs.
  if (product.block_sums)
    for (size_t block = 0; block < weights.grid.across; block += kLanes)
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        F32 offsets = load<F32>(steps + (kRowsAtOnce + r) * run + block);
        if (weights.zero_points) offsets *= load<F32>(steps + r * run + block);
#pragma GCC unroll 4
        for (int t = 0; t < Tokens; ++t)
          totals[r][t] =
              multiply_add(-offsets, load<F32>(product.block_sums + (token + t) * run + block), totals[r][t]);
      }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
    for (int t = 0; t < Tokens; ++t) sums[(token + t) * kBand + r] = sum_of(totals[r][t]);
}

template <class Multiplier>
void multiply_band(const Multiplier multiplier, const Packed& weights, const Product& product, size_t first_row,
                   size_t rows, float* steps, float* sums) {
  constexpr int kTokens = kLanes == 16 ? 4 : 2;  // as many as there are registers for
  const size_t run = scratch_run(weights.grid.across);
  const bool is_one_run = rows_are_one_run(weights);
  for (size_t done = 0; done < rows; done += kRowsAtOnce) {
    const size_t row = first_row + done;
    const size_t together = is_one_run && row + kRowsAtOnce <= weights.grid.rows ? kRowsAtOnce : 1;
    for (size_t r = 0; r < kRowsAtOnce; r += together)
      row_steps<int(Multiplier::kGain)>(weights, lesser(row + r, weights.grid.rows - 1), together, steps + r * run,
                                        steps + (kRowsAtOnce + r) * run);
    size_t token = 0;
    for (; token + kTokens <= product.tokens; token += kTokens)
      for (size_t r = 0; r < kRowsAtOnce; r += 2)
        multiply_tile<2, kTokens>(multiplier, weights, product, row + r, token, steps + r * run, sums + done + r);
    for (; token < product.tokens; ++token)
      multiply_tile<kRowsAtOnce, 1>(multiplier, weights, product, row, token, steps, sums + done);
  }
}

void write_band(const Product& product, size_t height, size_t first_row, size_t rows, const float* sums) {
  for (size_t done = 0; done < rows; done += kChunk) {
    const size_t row = first_row + done, count = lesser<size_t>(kChunk, rows - done);
    Chunk bias = {};
    if (product.bias)
      with_dense(product.bias_type, [&](auto type) INLINED {
        using Type = decltype(type);
        bias = read_chunk<Type>(reinterpret_cast<const typename Type::Stored*>(product.bias) + row, count);
      });
    with_dense(product.out_type, [&](auto type) INLINED {
      using Type = decltype(type);
      for (size_t token = 0; token < product.tokens; ++token) {
        Chunk chunk = read_chunk<Float32>(sums + token * kBand + done, count);
        for (int part = 0; part < kParts; ++part) chunk.parts[part] += bias.parts[part];
        write_chunk<Type>(reinterpret_cast<typename Type::Stored*>(product.out) + token * height + row, count, chunk);
      }
    });
  }
}

void multiply(const Packed& weights, const Product& product, size_t first_row, size_t rows, float* scratch) {
  float sums[kMostTokens * kBand];
  with_multiplier(weights.element, product.in_type, product.out_type, [&](auto multiplier) INLINED {
    multiply_band(multiplier, weights, product, first_row, rows, scratch, sums);
  });
  write_band(product, weights.grid.rows, first_row, rows, sums);
}

template <class Type, class Reader>
void decode_band(const Reader reader, const Packed& weights, size_t first_row, size_t rows, uint8_t* out,
                 float* steps) {
  const Grid grid = weights.grid;
  float* offsets = steps + kRowsAtOnce * scratch_run(grid.across);
  for (size_t r = 0; r < rows; ++r) {
    row_steps<int(Reader::kGain)>(weights, first_row + r, 1, steps, offsets);
    const uint8_t* codes = weights.codes + (first_row + r) * weights.row_bytes;
    auto* to = reinterpret_cast<typename Type::Stored*>(out) + r * grid.cols;
    size_t block = 0, block_end = grid.block_cols;
    auto decode = [&](size_t column, size_t count) INLINED {
      if (column == block_end) ++block, block_end += grid.block_cols;
      Bytes bytes = read_codes<Reader::kBits>(codes + column / 8 * Reader::kBits, count);
      const float zero = weights.minima ? 0 : offsets[block], minimum = weights.minima ? offsets[block] : 0;
      Chunk chunk;
      for (int part = 0; part < kParts; ++part)
        chunk.parts[part] = (reader.in_order(bytes, part) - zero) * steps[block] - minimum;
      write_chunk<Type>(to + column, count, chunk);
    };
    size_t column = 0;
    for (; column + kChunk <= grid.cols; column += kChunk) decode(column, kChunk);
    if (column < grid.cols) decode(column, grid.cols - column);
  }
}

void decode(const Packed& weights, size_t first_row, size_t rows, Dense dense, uint8_t* out, float* scratch) {
  with_reader(weights.element, [&](auto reader) INLINED {
    with_dense(dense, [&](auto type) INLINED {
      decode_band<decltype(type)>(reader, weights, first_row, rows, out, scratch);
    });
  });
}

Stride stride(const Element& element, Dense inputs, Dense out) {
  return with_multiplier(element, inputs, out, [](auto multiplier) {
    return Stride{kLanes, size_t(multiplier.kPerLane), size_t(kLanes * multiplier.kVectors)};
  });
}

// From consecutive values to one vector for each column of a lane.
template <int PerLane>
INLINE void part_columns(U32 (&vectors)[PerLane]) {
  for (int round = 1; round < PerLane; round *= 2) {
    U32 parted[PerLane];
    for (int i = 0; i < PerLane / 2; ++i) {
      parted[i] = shuffle<EverySecond<0>>(vectors[2 * i], vectors[2 * i + 1]);
      parted[i + PerLane / 2] = shuffle<EverySecond<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
    std::memcpy(vectors, parted, sizeof vectors);
  }
}

void spread(const Packed& weights, const Product& product, const uint8_t* token, float* inputs, float* block_sums) {
  const size_t cols = weights.grid.cols, width = weights.grid.block_cols;
  auto chunk_at = [&](size_t column) INLINED {
    return with_dense(product.in_type, [&](auto type) INLINED {
      using Type = decltype(type);
      const auto* values = reinterpret_cast<const typename Type::Stored*>(token);
      return column < cols ? read_chunk<Type>(values + column, lesser<size_t>(kChunk, cols - column)) : Chunk{};
    });
  };
  with_multiplier(weights.element, product.in_type, product.out_type, [&](auto multiplier) {
    using Multiplier = decltype(multiplier);
    for (size_t start = 0; start < cols; start += kLanes * Multiplier::kPerLane) {
      U32 columns[Multiplier::kPerLane];
      for (int i = 0; i < Multiplier::kPerLane; i += kParts) store(columns + i, chunk_at(start + i * kLanes));
      part_columns(columns);
      multiplier.lay_out(columns, inputs);
      inputs += kLanes * Multiplier::kVectors;
    }
  });
  for (size_t start = 0; block_sums && start < cols; start += width) {
    F32 sum = {};
    for (size_t column = start; column < lesser(start + width, cols); column += kChunk)
      for (F32 part : chunk_at(column).parts) sum += part;
    *block_sums++ = sum_of(sum);
  }
}

}  // namespace

const Kernels NARROWCAST_TARGET = {stride, spread, multiply, decode};

}  // namespace narrowcast::linear
