// The Python face of the feedback kernel: checks every size, releases the GIL, and owns no memory.
#include "../arguments.h"
#include "kernels.h"

namespace narrowcast::feedback {
namespace {

void round_panel(const std::string& target, Matrix<float> values, Matrix<const float> spread,
                 Matrix<const float, 1> importance, size_t group, const ElementFields& element_fields, int rounding,
                 const SearchFields& search_fields, Matrix<float> scales, Matrix<uint8_t> codes) {
  size_t width = values.shape(0), rows = values.shape(1), span = group ? group : 1;
  require(width <= kPanelWidth && width % span == 0 && rows % kRowMultiple == 0, "impossible panel");
  require(spread.shape(0) == width && spread.shape(1) == width && importance.shape(0) == width,
          "the feedback does not match the panel");
  require(scales.shape(0) == width / span && scales.shape(1) == rows && codes.shape(0) == width &&
              codes.shape(1) == rows, "an output does not match the panel");
  Panel panel{width, rows, group, values.data(), spread.data(), importance.data(), scales.data(), codes.data()};
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.round_panel(panel, writable_element_of(element_fields), rounding_of(rounding), search_of(search_fields));
}

}  // namespace
}  // namespace narrowcast::feedback

NB_MODULE(_feedback, module) {
  module.def("round_panel", narrowcast::feedback::round_panel, "target"_a, "values"_a.noconvert(), "spread"_a,
             "importance"_a, "group"_a, "element"_a, "rounding"_a, "search"_a, "scales"_a.noconvert(),
             "codes"_a.noconvert());
}
