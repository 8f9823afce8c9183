// The Python face of the comparison: checks every size, releases the GIL, and owns no memory.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <stdexcept>

#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace narrowcast;

namespace {

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ElementFields = std::tuple<int, bool, int, int, float, float, int, int, int>;
// Bytes and their dense type; then, for codes, the element, the block, the steps and the zero points.
using SideFields = std::tuple<Matrix<const uint8_t>, int, ElementFields, std::pair<size_t, size_t>,
                              std::optional<Matrix<const float>>, std::optional<Matrix<const int8_t>>>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

compare::Side side_of(const SideFields& fields, size_t rows, size_t cols) {
  const auto& [data, type, element_fields, block, steps, zero_points] = fields;
  const Element element = std::apply([](auto... field) { return Element{field...}; }, element_fields);
  require(type >= 0 && type <= int(Dense::float16), "unknown dense type");
  require(element.bits == 4 || element.bits == 6 || element.bits == 8, "codes have 4, 6 or 8 bits");
  require(element.mantissa_bits >= 0 && element.mantissa_bits < element.bits && element.bias >= 0 && element.bias < 64,
          "impossible element type");
  require(rows > 0 && cols > 0 && block.first > 0 && block.second > 0, "the matrix or its blocks are empty");
  const size_t bits = steps ? element.bits : Dense(type) == Dense::float32 ? 32 : 16;
  require(data.shape(0) == rows && data.shape(1) == (cols * bits + 7) / 8, "the two sides differ in shape");

  const size_t height = std::min(block.first, rows), width = std::min(block.second, cols);
  const size_t down = (rows + height - 1) / height, across = (cols + width - 1) / width;
  auto per_block = [&](const auto& array) {
    require(!array || (array->shape(0) == down && array->shape(1) == across), "an array does not match the block grid");
    return array ? array->data() : nullptr;
  };
  return {data.data(), Dense(type), element, {rows, cols, height, width, across, across * down},
          per_block(steps), per_block(zero_points)};
}

compare::Kernel* kernel_for(const std::string& target) {
#ifdef NARROWCAST_X86
  if (target == "avx2") return compare::avx2;
  if (target == "avx512") return compare::avx512;
#endif
  require(target == "baseline", "unknown instruction set");
  return compare::baseline;
}

void tally_rows(const std::string& target, const SideFields& expected, const SideFields& actual, size_t cols,
                float relative, float absolute, Matrix<double> out) {
  require(out.shape(1) == compare::kColumns, "the output has the wrong number of columns");
  const compare::Side first = side_of(expected, out.shape(0), cols), second = side_of(actual, out.shape(0), cols);
  compare::Kernel* kernel = kernel_for(target);
  nb::gil_scoped_release release;
  kernel(first, second, {relative, absolute}, out.data());
}

}  // namespace

NB_MODULE(_compare, module) {
  module.def("tally_rows", tally_rows, "target"_a, "expected"_a, "actual"_a, "cols"_a, "relative"_a, "absolute"_a,
             "out"_a.noconvert(), "`target` must be an instruction set that this processor runs.");
}
