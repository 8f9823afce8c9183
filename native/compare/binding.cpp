// The Python face of the comparison: checks every size, releases the GIL, and owns no memory.
#include "../arguments.h"
#include "kernels.h"

namespace narrowcast::compare {
namespace {

// Bytes and their dense type; then, for codes, the element, the block, the steps, the zero points and the minima.
using SideFields = std::tuple<Matrix<const uint8_t>, int, ElementFields, Block, std::optional<Matrix<const float>>,
                              std::optional<Matrix<const int8_t>>, std::optional<Matrix<const float>>>;

Side side_of(const SideFields& fields, size_t rows, size_t cols) {
  const auto& [data, type, element_fields, block, steps, zero_points, minima] = fields;
  const Element element = element_of(element_fields);
  const Grid grid = checked_grid(rows, cols, block);
  const size_t dense_bits = 8 * item_bytes(type), bits = steps ? element.bits : dense_bits;
  require(data.shape(0) == rows && data.shape(1) == (cols * bits + 7) / 8, "the two sides differ in shape");
  return {data.data(), Dense(type), element, grid, steps ? per_block(*steps, grid) : nullptr,
          zero_points ? per_block(*zero_points, grid) : nullptr, minima ? per_block(*minima, grid) : nullptr};
}

void tally_rows(const std::string& target, const SideFields& expected, const SideFields& actual, size_t cols,
                float relative, float absolute, Matrix<double> out) {
  require(out.shape(1) == kColumns, "the output has the wrong number of columns");
  const Side first = side_of(expected, out.shape(0), cols), second = side_of(actual, out.shape(0), cols);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.tally_rows(first, second, {relative, absolute}, out.data());
}

}  // namespace
}  // namespace narrowcast::compare

NB_MODULE(_compare, module) {
  using namespace narrowcast;
  using namespace narrowcast::compare;
  module.def("tally_rows", tally_rows, "target"_a, "expected"_a, "actual"_a, "cols"_a, "relative"_a, "absolute"_a,
             "out"_a.noconvert(), "`target` must be an instruction set that this processor runs.");
}
