// The Python face of the linear kernels: checks every size, releases the GIL, and hands out bands of rows to threads.
#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "../arguments.h"
#include "kernels.h"

namespace narrowcast::linear {
namespace {

using Span = std::pair<uintptr_t, size_t>;  // an address, and the bytes there
using Form = std::tuple<ElementFields, size_t, size_t, size_t, size_t, int, size_t, bool>;
using Parts =
    std::tuple<Span, Span, std::optional<Span>, std::optional<Span>, std::optional<Span>, std::optional<Span>>;
using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);  // GOMP_parallel

constexpr size_t kWeightsPerClaim = 1 << 18;

size_t ceil_div(size_t count, size_t unit) { return (count + unit - 1) / unit; }

uint8_t* sized(Span span, size_t bytes) {
  require(span.second == bytes, "an array does not match the shape of the matrix");
  return reinterpret_cast<uint8_t*>(span.first);
}

Packed packed_of(const Form& form, const Parts& parts) {
  const auto& [fields, rows, cols, block_rows, block_cols, scale_type, outer_span, outer_divides] = form;
  const auto& [codes, scales, outer, zero_points, minima, outer_minima] = parts;
  Element element = element_of(fields);
  for (size_t side : {rows, cols, block_rows, block_cols}) require(side > 0 && side < 1u << 30, "impossible shape");
  require(block_cols >= cols || block_cols % 16 == 0, "blocks must span rows, or a multiple of 16 columns");
  require(scale_type >= 0 && scale_type <= int(Scale::int8), "unknown scale type");
  require(outer_span % 8 == 0 && outer_span < 1u << 30 && !(outer_span & (outer_span - 1)) &&
              (!outer_span || (outer && !outer_divides && block_rows == 1)),
          "impossible outer scale");
  require(element.integer || !zero_points, "only integers have zero points");
  require(!minima || (element.integer && !zero_points && outer.has_value() == outer_minima.has_value()),
          "impossible minima");
  size_t across = ceil_div(cols, block_cols), count = across * ceil_div(rows, block_rows);
  size_t row_bytes = ceil_div(cols * element.bits, 8), outers = outer_span ? rows * ceil_div(across, outer_span) : 1;
  const size_t scale_bytes = count * (scale_type >= int(Scale::e4m3) ? 1 : item_bytes(scale_type));
  return {element,
          {rows, cols, block_rows, block_cols, across, count},
          row_bytes,
          sized(codes, rows * row_bytes),
          sized(scales, scale_bytes),
          Scale(scale_type),
          zero_points ? reinterpret_cast<const int8_t*>(sized(*zero_points, count)) : nullptr,
          outer ? reinterpret_cast<const float*>(sized(*outer, 4 * outers)) : nullptr,
          outer_span,
          outer_divides,
          minima ? sized(*minima, scale_bytes) : nullptr,
          outer_minima ? reinterpret_cast<const float*>(sized(*outer_minima, 4 * outers)) : nullptr};
}

// Zeros that start on a cache line.
class Floats {
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;

 public:
  explicit Floats(size_t count) : lines_(ceil_div(count, 16) + 1) {}
  float* data() { return lines_.data()->values; }
};

// Calls work(first row, rows, scratch) for each band. OpenMP threads spin for a while after each of torch's operations,
// so threads of our own would compete with them for cores. Given the runtime's entry point, we borrow them instead.
template <class Work>
void over_bands(const Packed& weights, size_t rows, size_t threads, uintptr_t openmp, Work work) {
  const size_t scratch_size = 2 * kRowsAtOnce * scratch_run(weights.grid.across) + 16;
  const size_t size = rows * weights.grid.cols;
  threads = std::max<size_t>(1, size < (openmp ? kWeightsPerClaim / 8 : kWeightsPerClaim * 8) ? 1 : threads);
  const size_t claim =
      kBand * ceil_div(std::min(kWeightsPerClaim, ceil_div(size, 4 * threads)), kBand * weights.grid.cols);
  Floats scratch(threads * scratch_size);
  std::atomic<size_t> next_row{0}, next_thread{0};
  auto drain = [&] {
    float* own = scratch.data() + next_thread++ * scratch_size;
    for (size_t start; (start = next_row.fetch_add(claim)) < rows;)
      for (size_t row = start; row < std::min(start + claim, rows); row += kBand)
        work(row, std::min(kBand, rows - row), own);
  };
  if (threads > 1 && openmp) {
    auto enter = [](void* body) { (*static_cast<decltype(drain)*>(body))(); };
    return reinterpret_cast<Parallel>(openmp)(enter, &drain, unsigned(threads), 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(drain);
  } catch (const std::system_error&) {  // those that did start share the work
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
}

struct LinearTarget {
  const Kernels* kernels;
};

void multiply(const LinearTarget& target, const Form& form, const Parts& parts, size_t tokens, Span values, int type,
              std::optional<Span> bias, int bias_type, Span out, int out_type, size_t threads, uintptr_t openmp) {
  const Packed weights = packed_of(form, parts);
  const auto& grid = weights.grid;
  require(tokens <= kMostTokens, "too many tokens");
  const size_t token_bytes = grid.cols * item_bytes(type);
  const uint8_t* given = sized(values, tokens * token_bytes);
  const Stride stride = target.kernels->stride(weights.element, Dense(type), Dense(out_type));
  const size_t columns = stride.lanes * stride.per_lane, strides = ceil_div(grid.cols, columns);
  const size_t token_floats = strides * stride.floats, run = scratch_run(grid.across);
  Floats inputs(tokens * (token_floats + run));
  float* block_sums = weights.minima || weights.zero_points ? inputs.data() + tokens * token_floats : nullptr;
  std::vector<int32_t> first_block(strides), lane_block(strides * stride.lanes);
  const Product product{tokens,
                        strides,
                        inputs.data(),
                        block_sums,
                        first_block.data(),
                        lane_block.data(),
                        bias ? sized(*bias, grid.rows * item_bytes(bias_type)) : nullptr,
                        sized(out, tokens * grid.rows * item_bytes(out_type)),
                        Dense(type),
                        Dense(bias_type),
                        Dense(out_type)};

  nb::gil_scoped_release release;
  for (size_t index = 0, block = 0, column = 0; index < strides; ++index)
    for (size_t lane = 0; lane < stride.lanes; ++lane, column += stride.per_lane) {
      if (column >= (block + 1) * grid.block_cols && block + 1 < grid.across) ++block;
      if (lane == 0) first_block[index] = int32_t(block);
      lane_block[index * stride.lanes + lane] = int32_t(block) - first_block[index];
    }
  for (size_t token = 0; token < tokens; ++token)
    target.kernels->spread(weights, product, given + token * token_bytes, inputs.data() + token * token_floats,
                           block_sums ? block_sums + token * run : nullptr);
  over_bands(weights, grid.rows, threads, openmp, [&](size_t row, size_t rows, float* scratch) {
    target.kernels->multiply(weights, product, row, rows, scratch);
  });
}

void decode(const LinearTarget& target, const Form& form, const Parts& parts, size_t first_row, size_t count, Span out,
            int type, size_t threads, uintptr_t openmp) {
  const Packed weights = packed_of(form, parts);
  require(count > 0 && count <= weights.grid.rows && first_row <= weights.grid.rows - count, "no such rows");
  const size_t row_bytes = weights.grid.cols * item_bytes(type);
  uint8_t* to = sized(out, count * row_bytes);
  nb::gil_scoped_release release;
  over_bands(weights, count, threads, openmp, [&](size_t row, size_t rows, float* scratch) {
    target.kernels->decode(weights, first_row + row, rows, Dense(type), to + row * row_bytes, scratch);
  });
}

nb::dict targets() {
  nb::dict found;
  found["baseline"] = LinearTarget{&baseline};
#ifdef NARROWCAST_X86
  found["avx2"] = LinearTarget{&avx2};
  found["avx512"] = LinearTarget{&avx512};
#endif
  return found;
}

}  // namespace
}  // namespace narrowcast::linear

NB_MODULE(_linear, module) {
  using namespace narrowcast::linear;
  nb::class_<LinearTarget>(module, "LinearTarget")
      .def("multiply", multiply, "form"_a, "parts"_a, "tokens"_a, "values"_a, "type"_a,
           "bias"_a.none(), "bias_type"_a, "out"_a, "out_type"_a, "threads"_a, "openmp"_a)
      .def("decode", decode, "form"_a, "parts"_a, "first_row"_a, "rows"_a, "out"_a, "type"_a,
           "threads"_a, "openmp"_a);
  module.def("targets", targets, "Every instruction set that was compiled. The codec knows which of them can run.");
}
