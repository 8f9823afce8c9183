// The Python face of the grid kernels: checks every size, releases the GIL, and writes to the caller's arrays.
#include "../arguments.h"
#include "kernels.h"

namespace narrowcast::grids {
namespace {

using GridFields =
    std::tuple<size_t, size_t, bool, bool, int, float, float, float, std::vector<std::tuple<float, float, bool>>>;
using PlaneFields = std::vector<std::tuple<size_t, size_t, size_t, size_t>>;

// The result points into `trials`.
Search grid_search_of(const ElementFields& element_fields, const GridFields& fields, std::vector<Trial>& trials) {
  const auto& [width, span, has_minima, has_zero_points, float_type, lowest, highest, room, given] = fields;
  const Element element = element_of(element_fields);
  item_bytes(float_type);
  require(element.integer && (element.bits < 8 || has_minima), "a grid has integer codes, and at 8 bits minima");
  require(width > 0 && width % 16 == 0 && width < 1u << 30, "impossible blocks");
  require(span == 0 || (width <= 32 && span <= 16 && span * width == kSuperBlock), "impossible super-blocks");
  require(has_minima || (width <= 32 && !has_zero_points), "wide blocks and zero points need minima");
  require(!element.has_table || (width == 32 && !has_minima), "a table goes with blocks of 32, without minima");
  for (const auto& [stretch, shift, from_best] : given) trials.push_back({stretch, shift, from_best});
  return {element, width, span, has_minima, has_zero_points, Dense(float_type),
          lowest,  highest, room, trials.data(), trials.size()};
}

Fitted fitted_of(const Matrix<float, 3>& grids, size_t down, size_t across) {
  require(grids.shape(0) == 4 && grids.shape(1) == down && grids.shape(2) == across,
          "the grids do not match the blocks");
  float* data = grids.data();
  return {data, data + down * across, data + 2 * down * across, data + 3 * down * across};
}

float fit(const std::string& target, Matrix<const uint8_t> values, int type, Matrix<const float, 1> importance,
          const ElementFields& element, const GridFields& fields, Matrix<uint8_t> codes, Matrix<float, 3> grids) {
  std::vector<Trial> trials;
  const Search search = grid_search_of(element, fields, trials);
  const size_t rows = values.shape(0), cols = importance.shape(0);
  require(values.shape(1) == cols * item_bytes(type), "the importance does not match the values");
  require(cols % (search.span ? kSuperBlock : search.width) == 0, "a row ends inside a block");
  require(codes.shape(0) == rows && codes.shape(1) == cols / 8 * search.element.bits,
          "the codes do not match the values");
  const Weights weights{values.data(), Dense(type), checked_grid(rows, cols, {1, search.width})};
  const Fitted fitted = fitted_of(grids, rows, weights.grid.across);
  const Kernels& kernels = KERNELS_OF(target);
  struct alignas(64) Column {
    uint8_t bytes[kScratchBytes];
  };
  std::vector<Column> scratch(search.width);
  nb::gil_scoped_release release;
  return kernels.fit(weights, search, importance.data(), codes.data(), fitted, scratch.data());
}

void round_panel(const std::string& target, Matrix<float> values, Matrix<const float> spread,
                 Matrix<const float, 1> importance, const ElementFields& element, const GridFields& fields,
                 Matrix<uint8_t> codes, Matrix<float, 3> grids) {
  std::vector<Trial> trials;
  const Search search = grid_search_of(element, fields, trials);
  const size_t width = values.shape(0), rows = values.shape(1);
  require(width <= feedback::kPanelWidth && width % search.width == 0 && rows % feedback::kRowMultiple == 0,
          "impossible panel");
  require(spread.shape(0) == width && spread.shape(1) == width && importance.shape(0) == width,
          "the feedback does not match the panel");
  require(codes.shape(0) == width && codes.shape(1) == rows, "the codes do not match the panel");
  const feedback::Panel panel{width,   rows,        search.width, values.data(), spread.data(), importance.data(),
                              nullptr, codes.data()};
  const Fitted fitted = fitted_of(grids, width / search.width, rows);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.round_panel(panel, search, fitted);
}

// The result points into `planes`.
template <class Stream, class Stored>
Records records_of(const Stream& stream, size_t bits, const PlaneFields& fields, const Stored& stored,
                   std::vector<Plane>& planes) {
  require(bits >= 2 && bits <= 6 && stream.shape(0) == stored.shape(0), "the codes do not match the records");
  const size_t values = stream.shape(1) * 8 / bits;
  require(values * bits == stream.shape(1) * 8 && values % 32 == 0 && values <= kSuperBlock, "impossible records");
  for (const auto& [offset, lowest_bit, width, stride] : fields) {
    require((width == 1 || width == 2 || width == 4) && lowest_bit < bits && lowest_bit + width <= bits,
            "impossible plane");
    require(
        stride == 1 ? width == 1 : stride && stride <= values && stride % 16 == 0 && values % (stride * 8 / width) == 0,
        "impossible stride");
    require(offset <= stored.shape(1) && values * width / 8 <= stored.shape(1) - offset,
            "a plane ends after its record");
    planes.push_back({offset, lowest_bit, width, stride});
  }
  return {stream.shape(0), values, bits, stored.shape(1), planes.data(), planes.size()};
}

void to_planes(const std::string& target, Matrix<const uint8_t> stream, size_t bits, const PlaneFields& fields,
               Matrix<uint8_t> stored) {
  std::vector<Plane> planes;
  const Records records = records_of(stream, bits, fields, stored, planes);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.to_planes(records, stream.data(), stored.data());
}

void from_planes(const std::string& target, Matrix<const uint8_t> stored, size_t bits, const PlaneFields& fields,
                 Matrix<uint8_t> stream) {
  std::vector<Plane> planes;
  const Records records = records_of(stream, bits, fields, stored, planes);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.from_planes(records, stored.data(), stream.data());
}

}  // namespace
}  // namespace narrowcast::grids

// An output that was converted would be a copy, and the result lost with it.
NB_MODULE(_grids, module) {
  using namespace narrowcast::grids;
  module.def("fit", fit, "target"_a, "values"_a, "type"_a, "importance"_a, "element"_a, "search"_a,
             "codes"_a.noconvert(), "grids"_a.noconvert());
  module.def("round_panel", round_panel, "target"_a, "values"_a.noconvert(), "spread"_a, "importance"_a, "element"_a,
             "search"_a, "codes"_a.noconvert(), "grids"_a.noconvert());
  module.def("to_planes", to_planes, "target"_a, "stream"_a, "bits"_a, "planes"_a, "records"_a.noconvert());
  module.def("from_planes", from_planes, "target"_a, "records"_a, "bits"_a, "planes"_a, "stream"_a.noconvert());
}
