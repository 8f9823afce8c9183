// What each instruction set implements for a linear layer whose weights stay packed.
#pragma once

#include "../codec/kernels.h"

namespace narrowcast::linear {

enum class Scale { float32, bfloat16, float16, e4m3, ue8m0, uint8, int8 };

constexpr size_t kBand = 32;       // rows in one piece of work
constexpr size_t kMostTokens = 32;  // in one product
constexpr size_t kRowsAtOnce = 4;

// An [out, in] matrix in the canonical packing. Blocks span whole rows, or a multiple of 16 columns.
struct Packed {
  Element element;
  Grid grid;
  size_t row_bytes;
  const uint8_t* codes;
  const uint8_t* scales;
  Scale scale_type;
  const int8_t* zero_points;  // or null
  const float* outer;         // or null
  size_t outer_span;  // blocks of a row under one outer scale, a power of two; 0 if there is one for the whole matrix
  bool outer_divides;
  const uint8_t* minima;        // of the scales' type, or null. There are then no zero points
  const float* outer_minima;  // or null
};

// A product walks along a row in strides. In each, a lane takes `per_lane` consecutive columns, so codes come out of
// a word by shifting alone, and a lane never straddles two blocks. The inputs are laid out to match.
struct Stride {
  size_t lanes, per_lane;
  size_t floats;  // that its inputs take
};

struct Product {
  size_t tokens, strides;
  const float* inputs;         // [token][stride], as the multiplier lays them out; zero past the end of a row
  const float* block_sums;     // of the inputs: a scratch run for each token; null without minima or zero points
  const int32_t* first_block;  // [stride]
  const int32_t* lane_block;   // [stride][lane], counted from the stride's first
  const uint8_t* bias;         // or null
  uint8_t* out;                // [token][row]
  Dense in_type, bias_type, out_type;
};

// `scratch` is a thread's own: 2 * kRowsAtOnce runs of `scratch_run` floats and one more vector, at first zero.
constexpr size_t scratch_run(size_t across) { return (across + 15) / 16 * 16; }

struct Kernels {
  Stride (*stride)(const Element&, Dense inputs, Dense out);
  void (*spread)(const Packed&, const Product&, const uint8_t* token, float* inputs, float* block_sums);
  void (*multiply)(const Packed&, const Product&, size_t first_row, size_t rows, float* scratch);
  void (*decode)(const Packed&, size_t first_row, size_t rows, Dense, uint8_t* out, float* scratch);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace narrowcast::linear
