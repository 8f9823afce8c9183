// Fitting a grid to each block, and GGUF's planes of bits. They are defined by kernels/grids.py and planes.py.
#pragma once

#include "../feedback/kernels.h"

namespace narrowcast::grids {

constexpr size_t kSuperBlock = 256, kScratchBytes = 128;

struct Trial {
  float stretch, shift;
  bool from_best;
};

struct Search {
  Element element;
  size_t width, span;  // values in a block, a multiple of 16; blocks in a super-block, or 0
  bool has_minima;
  bool has_zero_points;               // a minimum is a whole number of steps
  Dense float_type;                   // of scales and minima, where there are no super-blocks
  float lowest_scale, highest_scale;  // where there are super-blocks
  float room;
  const Trial* trials;
  size_t trial_count;
};

// One entry for each block.
struct Fitted {
  float *scales, *minima, *outer_scales, *outer_minima;
};

struct Plane {
  size_t offset, lowest_bit, bits, stride;
};

// Records of `values` codes each: as a bit stream, and in planes.
struct Records {
  size_t count, values, bits, record_bytes;
  const Plane* planes;
  size_t plane_count;
};

struct Kernels {
  // `scratch` has kScratchBytes for each column of a block, and starts on a cache line.
  float (*fit)(const Weights&, const Search&, const float* importance, uint8_t* codes, const Fitted&, void* scratch);
  void (*round_panel)(const feedback::Panel&, const Search&, const Fitted&);
  void (*to_planes)(const Records&, const uint8_t* stream, uint8_t* records);
  void (*from_planes)(const Records&, const uint8_t* records, uint8_t* stream);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace narrowcast::grids
