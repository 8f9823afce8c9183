// Checking what Python hands to any of the bindings. The tuples are made in kernels/native.py.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "codec/kernels.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace narrowcast {

template <class T, int Axes = 2>
using Matrix = nb::ndarray<T, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using Block = std::pair<size_t, size_t>;
using ElementFields = std::tuple<int, bool, int, int, float, float, int, int, int, std::vector<float>>;
using SearchFields = std::tuple<int, int, int, float, float, bool, float, int, float, bool, std::vector<int32_t>>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The caller names a target that the codec's own check of the processor has passed.
template <class Kernels>
const Kernels& named(const std::string& target, std::initializer_list<const Kernels*> compiled) {
  const char* const names[] = {"baseline", "avx2", "avx512"};
  const size_t index = std::find(names, names + compiled.size(), target) - names;
  require(index < compiled.size(), "unknown instruction set");
  return *compiled.begin()[index];
}

// Each extension's namespace has its own kernels under these names.
#ifdef NARROWCAST_X86
#define KERNELS_OF(target) named(target, {&baseline, &avx2, &avx512})
#else
#define KERNELS_OF(target) named(target, {&baseline})
#endif

inline size_t item_bytes(int dense_type) {
  require(dense_type >= 0 && dense_type <= int(Dense::float16), "unknown dense type");
  return Dense(dense_type) == Dense::float32 ? 4 : 2;
}

inline Grid checked_grid(size_t rows, size_t cols, Block block) {
  require(rows > 0 && cols > 0 && block.first > 0 && block.second > 0, "the matrix or its blocks are empty");
  return grid_of(rows, cols, block.first, block.second);
}

template <class Array>
auto* per_block(const Array& array, const Grid& grid, size_t items = 1) {
  require(array.shape(0) == grid.count / grid.across && array.shape(1) == grid.across * items,
          "an array does not match the block grid");
  return array.data();
}

inline Element element_of(const ElementFields& fields) {
  const auto& [bits, integer, mantissa_bits, bias, lowest, highest, highest_code, infinity, nan, table] = fields;
  Element element{bits, integer, mantissa_bits, bias, lowest, highest, highest_code, infinity, nan, !table.empty()};
  require(bits == 4 || bits == 6 || bits == 8 || (integer && bits >= 2 && bits <= 7), "impossible width of a code");
  require(table.empty() || (table.size() == 16 && bits == 4 && integer), "a table has 16 integers");
  std::copy(table.begin(), table.end(), element.table);
  require(element.mantissa_bits >= 0 && element.mantissa_bits < element.bits && element.bias >= 0 && element.bias < 65,
          "impossible element type");
  return element;
}

// For the kernels that round to any block and scale type.
inline Element writable_element_of(const ElementFields& fields) {
  Element element = element_of(fields);
  require(element.bits >= 4 && element.bits % 2 == 0 && !element.has_table, "codes have 4, 6 or 8 bits, evenly spaced");
  return element;
}

inline Rounding rounding_of(int mode) {
  require(mode >= 0 && mode <= int(Rounding::floor), "unknown rounding mode");
  return Rounding(mode);
}

// The result points into `fields`.
inline ScaleSearch search_of(const SearchFields& fields) {
  const auto& [bytes, mantissa_bits, bias, smallest, largest, follows_sign, divisor, bump, outer, divides, offsets] =
      fields;
  require((bytes == 1 || bytes == 2 || bytes == 4) && mantissa_bits >= 0 && mantissa_bits <= 23 && bias > 0 &&
              bias <= 127, "impossible scale type");
  return {bytes, mantissa_bits, bias,    smallest,       largest,       follows_sign, divisor,
          bump,  outer,         divides, offsets.data(), offsets.size()};
}

}  // namespace narrowcast
