// What each instruction set implements. The arithmetic is defined by kernels/reference.py.
#pragma once

#include <cstddef>
#include <cstdint>

namespace narrowcast {

enum class Dense { float32, bfloat16, float16 };
enum class Rounding { rint, round, floor };

// A row-major matrix cut into blocks, numbered row-major. Edge blocks may be partial.
struct Grid {
  size_t rows, cols, block_rows, block_cols;
  size_t across, count;  // blocks in one band of rows, and in all
};

static inline Grid grid_of(size_t rows, size_t cols, size_t block_rows, size_t block_cols) {
  if (block_rows > rows) block_rows = rows;
  if (block_cols > cols) block_cols = cols;
  size_t across = (cols + block_cols - 1) / block_cols, down = (rows + block_rows - 1) / block_rows;
  return {rows, cols, block_rows, block_cols, across, across * down};
}

struct Weights {
  const void* data;
  Dense type;
  Grid grid;
};

struct Element {
  int bits;
  bool integer;
  int mantissa_bits;
  int bias;  // of a float's exponent, or what an integer's code adds to its value
  float lowest, highest;
  int highest_code, infinity_code, nan_code;  // -1 where there is none
  bool has_table = false;                     // of a 4-bit integer's values, rising
  float table[16] = {};
};

// How a block's extreme value becomes its scale; see ScaleSearch in kernels/spec.py.
struct ScaleSearch {
  int bytes, mantissa_bits, bias;
  float smallest, largest;
  bool follows_sign;
  float divisor;
  int bump_above;
  float outer;
  bool outer_divides;
  const int32_t* offsets;
  size_t offset_count;
};

// A float32 scale for every `width` values of a row, on top of the blocks' own.
struct OuterScales {
  size_t width;
  float smallest;
  float* scales;
  float* row_buffer;
};

// A kernel that returns a float returns the largest magnitude it met, or NaN if it met one.
struct Kernels {
  void (*maxima)(const Weights&, float* maxima);
  void (*errors)(const Weights&, const Element&, Rounding, const float* steps, float* errors);
  void (*encode)(const Weights&, const Element&, Rounding, const float* steps, uint8_t* codes);
  float (*quantize)(const Weights&, const Element&, Rounding, const ScaleSearch&, uint8_t* codes, uint8_t* scales);
  float (*quantize_nested)(const Weights&, const Element&, Rounding, const ScaleSearch&, const OuterScales&,
                           uint8_t* codes, uint8_t* scales);
  float (*decode)(const Grid&, const Element&, const uint8_t* codes, const float* steps, const int8_t* zero_points,
                  const float* minima, Dense, void* out);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace narrowcast
