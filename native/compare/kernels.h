// What each instruction set implements. The arithmetic is defined by kernels/compare.py.
#pragma once

#include "../codec/kernels.h"

namespace narrowcast::compare {

// One matrix: dense values, or codes where there are steps.
struct Side {
  const uint8_t* data;
  Dense type;
  Element element;
  Grid grid;
  const float* steps;
  const int8_t* zero_points;
  const float* minima;
};

// Added to every bound: a share of the value's size, and a constant.
struct Slack {
  float relative, absolute;
};

// The fields of `Tally`, in its order.
enum Column {
  kUnequal, kExceeding, kClipped, kOffNearest, kOffFloor, kNotFinite, kCounts,
  kAbsolute = kCounts, kSigned, kNoise, kExpectedEnergy, kActualEnergy, kStepEnergy, kSums,
  kLargestError = kSums, kPeak, kColumns
};

struct Kernels {
  void (*tally_rows)(const Side& expected, const Side& actual, Slack, double* rows);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace narrowcast::compare
