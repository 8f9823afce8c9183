// Multiplying by packed weights without writing them out, and decoding them for a matrix product. Sums are float32.
#include "steps.h"

namespace narrowcast::linear {
namespace {

INLINE float sum_of(F32 lanes) {
  using Four = float __attribute__((vector_size(16)));
  Four sum = {};
  for (int i = 0; i < kLanes / 4; ++i) sum += load<Four>(reinterpret_cast<const char*>(&lanes) + 16 * i);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

enum class Offset { none, zero_point, minimum };

// Rows times tokens, with every sum in a register. Past the matrix's end its last row is repeated.
template <int Rows, int Tokens, Offset Kind, class Reader>
INLINE void multiply_tile(const Reader reader, const Packed& weights, const Product& product, size_t row, size_t token,
                          const float* steps, float* sums) {
  constexpr size_t kColumns = kLanes * Reader::kPerLane, kBytes = kColumns * Reader::kBits / 8;
  const size_t run = scratch_run(weights.grid.across), token_size = product.strides * kColumns;
  const size_t ahead = kRowsAtOnce * weights.row_bytes;
  const uint8_t* codes[Rows];
  for (int r = 0; r < Rows; ++r) codes[r] = weights.codes + lesser(row + r, weights.grid.rows - 1) * weights.row_bytes;
  F32 totals[Rows][Tokens] = {};

  auto add = [&](size_t stride, auto read) INLINED {
    const float* inputs = product.inputs + token * token_size + stride * kColumns;
    const float* first = steps + product.first_block[stride];
    const U32 blocks = load<U32>(product.lane_block + stride * kLanes);
    [[maybe_unused]] F32 input_sums[Tokens] = {};
    if constexpr (Kind == Offset::minimum)
      for (int t = 0; t < Tokens; ++t)
        for (int column = 0; column < Reader::kPerLane; ++column)
          input_sums[t] += load<F32>(inputs + t * token_size + column * kLanes);
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const auto word = read(codes[r] + stride * kBytes);
      F32 offset = {}, partial[Tokens];
      if constexpr (Kind != Offset::none) offset = pick(load<F32>(first + (kRowsAtOnce + r) * run), blocks);
#pragma GCC unroll 8
      for (int column = 0; column < Reader::kPerLane; ++column) {
        F32 value = reader.value(word, column);
        if constexpr (Kind == Offset::zero_point) value -= offset;
#pragma GCC unroll 4
        for (int t = 0; t < Tokens; ++t) {
          F32 input = load<F32>(inputs + t * token_size + column * kLanes);
          partial[t] = column ? multiply_add(value, input, partial[t]) : value * input;
        }
      }
      const F32 step = pick(load<F32>(first + r * run), blocks);
#pragma GCC unroll 4
      for (int t = 0; t < Tokens; ++t) {
        totals[r][t] = multiply_add(partial[t], step, totals[r][t]);
        if constexpr (Kind == Offset::minimum) totals[r][t] = multiply_add(input_sums[t], -offset, totals[r][t]);
      }
    }
  };

  const size_t whole = weights.row_bytes / kBytes;
  for (size_t stride = 0; stride < whole; ++stride)
    add(stride, [&](const uint8_t* from) INLINED {
      // Rows are too short for the processor to see streams in them.
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead));
      return reader.read(from);
    });
  if (whole < product.strides)
    add(whole, [&](const uint8_t* from) INLINED {
      return reader.read(Tail<kBytes>(from, weights.row_bytes - whole * kBytes).bytes);
    });
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
    for (int t = 0; t < Tokens; ++t) sums[(token + t) * kBand + r] = sum_of(totals[r][t]);
}

template <Offset Kind, class Reader>
void multiply_band(const Reader reader, const Packed& weights, const Product& product, size_t first_row, size_t rows,
                   float* steps, float* sums) {
  constexpr int kTokens = kLanes == 16 ? 4 : 2;  // as many as there are registers for
  const size_t run = scratch_run(weights.grid.across);
  for (size_t done = 0; done < rows; done += kRowsAtOnce) {
    const size_t row = first_row + done;
    for (size_t r = 0; r < kRowsAtOnce; ++r)
      row_steps(weights, lesser(row + r, weights.grid.rows - 1), Reader::kGain, steps + r * run,
                steps + (kRowsAtOnce + r) * run);
    size_t token = 0;
    for (; token + kTokens <= product.tokens; token += kTokens)
      for (size_t r = 0; r < kRowsAtOnce; r += 2)
        multiply_tile<2, kTokens, Kind>(reader, weights, product, row + r, token, steps + r * run, sums + done + r);
    for (; token < product.tokens; ++token)
      multiply_tile<kRowsAtOnce, 1, Kind>(reader, weights, product, row, token, steps, sums + done);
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
  with_reader(weights.element, [&](auto reader) INLINED {
    if (weights.zero_points) multiply_band<Offset::zero_point>(reader, weights, product, first_row, rows, scratch, sums);
    else if (weights.minima) multiply_band<Offset::minimum>(reader, weights, product, first_row, rows, scratch, sums);
    else multiply_band<Offset::none>(reader, weights, product, first_row, rows, scratch, sums);
  });
  write_band(product, weights.grid.rows, first_row, rows, sums);
}

template <class Type, class Reader>
void decode_band(const Reader reader, const Packed& weights, size_t first_row, size_t rows, uint8_t* out, float* steps) {
  const Grid grid = weights.grid;
  float* offsets = steps + kRowsAtOnce * scratch_run(grid.across);
  for (size_t r = 0; r < rows; ++r) {
    row_steps(weights, first_row + r, Reader::kGain, steps, offsets);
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

Stride stride(const Element& element) {
  return with_reader(element, [](auto reader) { return Stride{kLanes, size_t(reader.kPerLane)}; });
}

void spread(const uint8_t* token, Dense dense, size_t cols, Stride stride, float* inputs) {
  const size_t columns = kLanes * stride.per_lane;
  with_dense(dense, [&](auto type) INLINED {
    using Type = decltype(type);
    const auto* from = reinterpret_cast<const typename Type::Stored*>(token);
    for (size_t start = 0; start < cols; start += columns) {
      float values[kLanes * 8] = {};
      for (size_t done = 0; done < columns && start + done < cols; done += kChunk)
        store(values + done, read_chunk<Type>(from + start + done, lesser<size_t>(kChunk, cols - start - done)));
      for (size_t column = 0; column < stride.per_lane; ++column)
        for (int lane = 0; lane < kLanes; ++lane)
          inputs[start + column * kLanes + lane] = values[lane * stride.per_lane + column];
    }
  });
}

}  // namespace

const Kernels NARROWCAST_TARGET = {stride, spread, multiply, decode};

}  // namespace narrowcast::linear
