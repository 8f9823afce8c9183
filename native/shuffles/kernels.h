// Moving bytes and nibbles between the canonical packing and those of the layouts. Defined by kernels/shuffles.py.
#pragma once

#include <cstddef>
#include <cstdint>

namespace narrowcast::shuffles {

constexpr size_t kNibbles = 8;  // in a 32-bit word

// `to` has the rows that `from` has as columns.
struct Turn {
  const uint8_t* from;
  uint8_t* to;
  size_t rows, cols;            // of `from`, in items
  size_t from_pitch, to_pitch;  // bytes from one row to the next
};

// Each record is `scale_bytes` of scales, then `code_bytes` of codes.
struct Interleaving {
  size_t count, scale_bytes, code_bytes;
  size_t group_bytes;  // of 4-bit codes whose halves share bytes; 0 leaves the codes as they are
};

struct Kernels {
  void (*transpose)(const Turn&, size_t item_bytes);
  // The items are words. Each order says which of eight items a word's nibbles hold, lowest first.
  void (*transpose_nibbles)(const Turn&, const int* from_order, const int* to_order);
  void (*swap_nibbles)(const uint8_t* from, size_t count, uint8_t* to);
  void (*interleave)(const Interleaving&, const uint8_t* scales, const uint8_t* codes, uint8_t* records);
  void (*deinterleave)(const Interleaving&, const uint8_t* records, uint8_t* scales, uint8_t* codes);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace narrowcast::shuffles
