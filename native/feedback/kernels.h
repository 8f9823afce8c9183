// Rounding with error feedback. The arithmetic is defined by kernels/feedback.py.
#pragma once

#include "../codec/kernels.h"

namespace narrowcast::feedback {

constexpr size_t kPanelWidth = 128, kRowMultiple = 16;

// Some columns of a matrix, transposed, so that each lane of a vector follows one row.
struct Panel {
  size_t width, rows;
  size_t group;             // columns that share a scale; 0 where `scales` holds a given step for every value
  float* values;            // [width, rows]; each becomes its rounding error
  const float* spread;      // [width, width]: the share of a column's error that each later one takes
  const float* importance;  // [width]: the cost of a column's squared error
  float* scales;            // [width / group, rows]
  uint8_t* codes;           // [width, rows]
};

struct Kernels {
  void (*round_panel)(const Panel&, const Element&, Rounding, const ScaleSearch&);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace narrowcast::feedback
