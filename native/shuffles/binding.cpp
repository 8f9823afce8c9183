// The Python face of the shuffles: checks every size, releases the GIL, and writes to the caller's arrays.
#include <nanobind/stl/array.h>

#include "../arguments.h"
#include "kernels.h"

namespace narrowcast::shuffles {
namespace {

template <class T>
using Rows = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;  // that need not touch each other
using Order = std::array<int, kNibbles>;

// `items` of `to`'s rows come from each item of `from`.
Turn turn_of(const Rows<const uint8_t>& from, const Rows<uint8_t>& to, size_t item_bytes, size_t items) {
  require((from.stride(1) == 1 || from.shape(1) == 1) && (to.stride(1) == 1 || to.shape(1) == 1), "a row has gaps");
  const size_t rows = from.shape(0), cols = from.shape(1) / item_bytes;
  require(cols * item_bytes == from.shape(1) && rows % items == 0, "the matrix ends inside an item");
  require(to.shape(0) == cols * items && to.shape(1) == rows / items * item_bytes, "the output has another shape");
  return {from.data(), to.data(), rows, cols, size_t(from.stride(0)), size_t(to.stride(0))};
}

void transpose(const std::string& target, Rows<const uint8_t> from, size_t item_bytes, Rows<uint8_t> to) {
  require(item_bytes == 1 || item_bytes == 2 || item_bytes == 4 || item_bytes == 8, "impossible items");
  const Turn turn = turn_of(from, to, item_bytes, 1);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.transpose(turn, item_bytes);
}

void transpose_nibbles(const std::string& target, Rows<const uint8_t> from, Order from_order, Order to_order,
                       Rows<uint8_t> to) {
  for (const Order& order : {from_order, to_order})
    require(std::is_permutation(order.begin(), order.end(), Order{0, 1, 2, 3, 4, 5, 6, 7}.begin()), "impossible order");
  const Turn turn = turn_of(from, to, 4, kNibbles);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.transpose_nibbles(turn, from_order.data(), to_order.data());
}

void swap_nibbles(const std::string& target, Matrix<const uint8_t> from, Matrix<uint8_t> to) {
  require(from.size() == to.size(), "the output has another shape");
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.swap_nibbles(from.data(), from.size(), to.data());
}

template <class Part, class Records>
Interleaving interleaving_of(const Part& scales, const Part& codes, size_t group_bytes, const Records& records) {
  const Interleaving sizes{records.shape(0), scales.shape(1), codes.shape(1), group_bytes};
  require(scales.shape(0) == sizes.count && codes.shape(0) == sizes.count &&
              records.shape(1) == sizes.scale_bytes + sizes.code_bytes, "the parts do not match the records");
  require((sizes.scale_bytes == 1 || sizes.scale_bytes == 2 || sizes.scale_bytes == 4) && sizes.code_bytes % 16 == 0 &&
              (group_bytes == 0 || group_bytes == 8 || group_bytes == 16), "impossible records");
  return sizes;
}

void interleave(const std::string& target, Matrix<const uint8_t> scales, Matrix<const uint8_t> codes,
                size_t group_bytes, Matrix<uint8_t> records) {
  const Interleaving sizes = interleaving_of(scales, codes, group_bytes, records);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.interleave(sizes, scales.data(), codes.data(), records.data());
}

void deinterleave(const std::string& target, Matrix<const uint8_t> records, size_t group_bytes, Matrix<uint8_t> scales,
                  Matrix<uint8_t> codes) {
  const Interleaving sizes = interleaving_of(scales, codes, group_bytes, records);
  const Kernels& kernels = KERNELS_OF(target);
  nb::gil_scoped_release release;
  kernels.deinterleave(sizes, records.data(), scales.data(), codes.data());
}

}  // namespace
}  // namespace narrowcast::shuffles

// An output that was converted would be a copy, and the result lost with it.
NB_MODULE(_shuffles, module) {
  using namespace narrowcast::shuffles;
  module.def("transpose", transpose, "target"_a, "matrix"_a, "item_bytes"_a, "out"_a.noconvert());
  module.def("transpose_nibbles", transpose_nibbles, "target"_a, "matrix"_a, "order"_a, "new_order"_a,
             "out"_a.noconvert());
  module.def("swap_nibbles", swap_nibbles, "target"_a, "matrix"_a, "out"_a.noconvert());
  module.def("interleave", interleave, "target"_a, "scales"_a, "codes"_a, "group_bytes"_a, "records"_a.noconvert());
  module.def("deinterleave", deinterleave, "target"_a, "records"_a, "group_bytes"_a, "scales"_a.noconvert(),
             "codes"_a.noconvert());
}
