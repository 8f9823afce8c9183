// The Python face of the kernels: checks every size, releases the GIL, and writes to the caller's arrays.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace narrowcast;

namespace {

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Block = std::pair<size_t, size_t>;
using ElementFields = std::tuple<int, bool, int, int, float, float, int, int, int>;
using SearchFields = std::tuple<int, int, int, float, float, bool, float, int, float, bool, std::vector<int32_t>>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Array>
auto* sized(const Array& array, size_t rows, size_t cols, const char* message) {
  require(array.shape(0) == rows && array.shape(1) == cols, message);
  return array.data();
}

template <class Array>
auto* per_block(const Array& array, const Grid& grid, size_t items = 1) {
  return sized(array, grid.count / grid.across, grid.across * items, "an array does not match the block grid");
}

template <class Array>
auto* packed(const Array& codes, const Grid& grid, const Element& element) {
  require(grid.across == 1 || grid.block_cols * element.bits % 8 == 0, "blocks must start on a byte");
  return sized(codes, grid.rows, (grid.cols * element.bits + 7) / 8, "the codes do not match the values");
}

// Dense values arrive as bytes, because DLPack and the buffer protocol disagree about bfloat16.
template <class Array>
Weights weights_of(const Array& bytes, int type, Block block) {
  require(type >= 0 && type <= int(Dense::float16), "unknown dense type");
  size_t item = Dense(type) == Dense::float32 ? 4 : 2;
  size_t rows = bytes.shape(0), cols = bytes.shape(1) / item;
  require(rows > 0 && cols > 0 && bytes.shape(1) % item == 0, "the matrix is empty or ends inside a value");
  require(block.first > 0 && block.second > 0, "blocks cannot be empty");
  return {bytes.data(), Dense(type), grid_of(rows, cols, block.first, block.second)};
}

Element element_of(const ElementFields& fields) {
  Element element = std::apply([](auto... field) { return Element{field...}; }, fields);
  require(element.bits == 4 || element.bits == 6 || element.bits == 8, "codes have 4, 6 or 8 bits");
  require(element.mantissa_bits >= 0 && element.mantissa_bits < element.bits && element.bias >= 0 && element.bias < 64,
          "impossible element type");
  return element;
}

Rounding rounding_of(int mode) {
  require(mode >= 0 && mode <= int(Rounding::floor), "unknown rounding mode");
  return Rounding(mode);
}

ScaleSearch search_of(const SearchFields& fields) {
  const auto& [bytes, mantissa_bits, bias, smallest, largest, follows_sign, divisor, bump, outer, divides, offsets] =
      fields;
  require((bytes == 1 || bytes == 2 || bytes == 4) && mantissa_bits >= 0 && mantissa_bits <= 23 && bias > 0 &&
              bias <= 127, "impossible scale type");
  return {bytes, mantissa_bits, bias,    smallest,       largest,       follows_sign, divisor,
          bump,  outer,         divides, offsets.data(), offsets.size()};
}

struct Target {
  const Kernels* kernels;
};

nb::dict targets() {
  nb::dict found;
  found["baseline"] = Target{&baseline};
#ifdef NARROWCAST_X86
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found["avx2"] = Target{&avx2};
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    found["avx512"] = Target{&avx512};
#endif
  return found;
}

void maxima(const Target& target, Matrix<const uint8_t> values, int type, Block block, Matrix<float> out) {
  Weights weights = weights_of(values, type, block);
  nb::gil_scoped_release release;
  target.kernels->maxima(weights, per_block(out, weights.grid));
}

void errors(const Target& target, Matrix<const uint8_t> values, int type, Block block, const ElementFields& element,
            int rounding, Matrix<const float> steps, Matrix<float> out) {
  Weights weights = weights_of(values, type, block);
  nb::gil_scoped_release release;
  target.kernels->errors(weights, element_of(element), rounding_of(rounding), per_block(steps, weights.grid),
                         per_block(out, weights.grid));
}

void encode(const Target& target, Matrix<const uint8_t> values, int type, Block block, const ElementFields& fields,
            int rounding, Matrix<const float> steps, Matrix<uint8_t> out) {
  Weights weights = weights_of(values, type, block);
  Element element = element_of(fields);
  nb::gil_scoped_release release;
  target.kernels->encode(weights, element, rounding_of(rounding), per_block(steps, weights.grid),
                         packed(out, weights.grid, element));
}

float quantize(const Target& target, Matrix<const uint8_t> values, int type, Block block, const ElementFields& fields,
               int rounding, const SearchFields& search_fields, Matrix<uint8_t> out, Matrix<uint8_t> scales) {
  Weights weights = weights_of(values, type, block);
  Element element = element_of(fields);
  ScaleSearch search = search_of(search_fields);
  nb::gil_scoped_release release;
  return target.kernels->quantize(weights, element, rounding_of(rounding), search, packed(out, weights.grid, element),
                                  per_block(scales, weights.grid, search.bytes));
}

float quantize_nested(const Target& target, Matrix<const uint8_t> values, int type, Block block,
                      const ElementFields& fields, int rounding, const SearchFields& search_fields, size_t width,
                      float smallest, Matrix<uint8_t> out, Matrix<uint8_t> scales, Matrix<float> outer_scales) {
  Weights weights = weights_of(values, type, block);
  require(block.first == 1, "nested blocks must be one row high");
  Element element = element_of(fields);
  ScaleSearch search = search_of(search_fields);
  std::vector<float> row(weights.grid.cols);
  OuterScales outer{width, smallest, per_block(outer_scales, weights_of(values, type, {1, width}).grid), row.data()};
  nb::gil_scoped_release release;
  return target.kernels->quantize_nested(weights, element, rounding_of(rounding), search, outer,
                                         packed(out, weights.grid, element),
                                         per_block(scales, weights.grid, search.bytes));
}

float decode(const Target& target, Matrix<const uint8_t> codes, Block block, const ElementFields& fields,
             Matrix<const float> steps, std::optional<Matrix<const int8_t>> zero_points, Matrix<uint8_t> out,
             int type) {
  Weights weights = weights_of(out, type, block);
  Element element = element_of(fields);
  nb::gil_scoped_release release;
  return target.kernels->decode(weights.grid, element, packed(codes, weights.grid, element),
                                per_block(steps, weights.grid),
                                zero_points ? per_block(*zero_points, weights.grid) : nullptr, weights.type, out.data());
}

}  // namespace

// An output that was converted would be a copy, and the result lost with it.
NB_MODULE(_codec, module) {
  nb::class_<Target>(module, "Target")
      .def("maxima", maxima, "values"_a, "type"_a, "block"_a, "out"_a.noconvert())
      .def("errors", errors, "values"_a, "type"_a, "block"_a, "element"_a, "rounding"_a, "steps"_a,
           "out"_a.noconvert())
      .def("encode", encode, "values"_a, "type"_a, "block"_a, "element"_a, "rounding"_a, "steps"_a,
           "out"_a.noconvert())
      .def("quantize", quantize, "values"_a, "type"_a, "block"_a, "element"_a, "rounding"_a, "search"_a,
           "out"_a.noconvert(), "scales"_a.noconvert())
      .def("quantize_nested", quantize_nested, "values"_a, "type"_a, "block"_a, "element"_a, "rounding"_a, "search"_a,
           "width"_a, "smallest"_a, "out"_a.noconvert(), "scales"_a.noconvert(), "outer_scales"_a.noconvert())
      .def("decode", decode, "codes"_a, "block"_a, "element"_a, "steps"_a, "zero_points"_a.none(),
           "out"_a.noconvert(), "type"_a);
  module.def("targets", targets, "The instruction sets this processor runs, slowest first.");
}
