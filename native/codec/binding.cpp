// The Python face of the kernels: checks every size, releases the GIL, and writes to the caller's arrays.
#include "../arguments.h"

using namespace narrowcast;

namespace {

template <class Array>
auto* packed(const Array& codes, const Grid& grid, const Element& element) {
  require(grid.across == 1 || grid.block_cols * element.bits % 8 == 0, "blocks must start on a byte");
  require(codes.shape(0) == grid.rows && codes.shape(1) == (grid.cols * element.bits + 7) / 8,
          "the codes do not match the values");
  return codes.data();
}

// Dense values arrive as bytes, because DLPack and the buffer protocol disagree about bfloat16.
template <class Array>
Weights weights_of(const Array& bytes, int type, Block block) {
  require(bytes.shape(1) % item_bytes(type) == 0, "the matrix ends inside a value");
  return {bytes.data(), Dense(type), checked_grid(bytes.shape(0), bytes.shape(1) / item_bytes(type), block)};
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
  target.kernels->errors(weights, writable_element_of(element), rounding_of(rounding), per_block(steps, weights.grid),
                         per_block(out, weights.grid));
}

void encode(const Target& target, Matrix<const uint8_t> values, int type, Block block, const ElementFields& fields,
            int rounding, Matrix<const float> steps, Matrix<uint8_t> out) {
  Weights weights = weights_of(values, type, block);
  Element element = writable_element_of(fields);
  nb::gil_scoped_release release;
  target.kernels->encode(weights, element, rounding_of(rounding), per_block(steps, weights.grid),
                         packed(out, weights.grid, element));
}

float quantize(const Target& target, Matrix<const uint8_t> values, int type, Block block, const ElementFields& fields,
               int rounding, const SearchFields& search_fields, Matrix<uint8_t> out, Matrix<uint8_t> scales) {
  Weights weights = weights_of(values, type, block);
  Element element = writable_element_of(fields);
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
  Element element = writable_element_of(fields);
  ScaleSearch search = search_of(search_fields);
  std::vector<float> row(weights.grid.cols);
  OuterScales outer{width, smallest, per_block(outer_scales, weights_of(values, type, {1, width}).grid), row.data()};
  nb::gil_scoped_release release;
  return target.kernels->quantize_nested(weights, element, rounding_of(rounding), search, outer,
                                         packed(out, weights.grid, element),
                                         per_block(scales, weights.grid, search.bytes));
}

float decode(const Target& target, Matrix<const uint8_t> codes, Block block, const ElementFields& fields,
             Matrix<const float> steps, std::optional<Matrix<const int8_t>> zero_points,
             std::optional<Matrix<const float>> minima, Matrix<uint8_t> out, int type) {
  Weights weights = weights_of(out, type, block);
  Element element = element_of(fields);
  nb::gil_scoped_release release;
  return target.kernels->decode(weights.grid, element, packed(codes, weights.grid, element),
                                per_block(steps, weights.grid),
                                zero_points ? per_block(*zero_points, weights.grid) : nullptr,
                                minima ? per_block(*minima, weights.grid) : nullptr, weights.type, out.data());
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
      .def("decode", decode, "codes"_a, "block"_a, "element"_a, "steps"_a, "zero_points"_a.none(), "minima"_a.none(),
           "out"_a.noconvert(), "type"_a);
  module.def("targets", targets, "The instruction sets this processor runs, slowest first.");
}
