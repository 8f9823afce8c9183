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

// A kernel that returns a float returns the largest magnitude it met, or NaN if it met one.
struct Kernels {
  void (*maxima)(const Weights&, float* maxima);
  void (*divide)(const Weights&, const float* divisors, float limit, float* quotients);
  void (*errors)(const Weights&, const Element&, Rounding, const float* steps, float* errors);
  void (*encode)(const Weights&, const Element&, Rounding, const float* steps, uint8_t* codes);
  float (*quantize)(const Weights&, const Element&, Rounding, const ScaleSearch&, uint8_t* codes, uint8_t* scales);
  float (*decode)(const Grid&, const Element&, const uint8_t* codes, const float* steps, const int8_t* zero_points,
                  Dense, void* out);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace narrowcast
