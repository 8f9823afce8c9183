// Compares two matrices row by row. Each side is first spread into floats a span at a time, so that one loop
// serves every pair of formats.
#include "kernels.h"

#include "../codec/dense.h"
#include "../codec/elements.h"
#include "../codec/packing.h"

namespace narrowcast::compare {
namespace {

constexpr size_t kSpan = 512;
constexpr float kClipReach = 2;

struct Span {
  alignas(64) float values[kSpan], units[kSpan], steps[kSpan];  // a unit is a code's own value
  alignas(64) uint32_t codes[kSpan];                            // only where the element has a table
};

using Spread = void (*)(const Side&, size_t row, size_t left, size_t count, Span&);

template <class Type>
void spread_dense(const Side& side, size_t row, size_t left, size_t count, Span& span) {
  auto* from = reinterpret_cast<const typename Type::Stored*>(side.data) + row * side.grid.cols + left;
  for (size_t i = 0; i < count; i += kChunk)
    store(span.values + i, read_chunk<Type>(from + i, lesser<size_t>(kChunk, count - i)));
}

template <int Bits, class Decoder>
void spread_codes(const Side& side, size_t row, size_t left, size_t count, Span& span) {
  const Decoder decoder{side.element};
  const size_t width = side.grid.block_cols;
  const uint8_t* codes = side.data + row * packed_bytes<Bits>(side.grid.cols) + left * Bits / 8;
  const size_t first = row / side.grid.block_rows * side.grid.across + left / width;
  const float* steps = side.steps + first;
  const int8_t* zero_points = side.zero_points ? side.zero_points + first : nullptr;
  const float* minima = side.minima ? side.minima + first : nullptr;
  size_t block = 0, remaining = width - left % width;
  for (size_t i = 0; i < count; i += kChunk) {
    const size_t length = lesser<size_t>(kChunk, count - i);
    Chunk step = {}, zero = {}, minimum = {};
    for (size_t lane = 0; lane < length;) {
      const float shift = zero_points ? zero_points[block] : 0, lowest = minima ? minima[block] : 0;
      const size_t run = length == kChunk && lane == 0 && remaining >= kChunk ? kChunk : 1;
      if (run == kChunk) {
        for (int part = 0; part < kParts; ++part)
          step.parts[part] = splat(steps[block]), zero.parts[part] = splat(shift), minimum.parts[part] = splat(lowest);
      } else {
        step.parts[lane / kLanes][lane % kLanes] = steps[block];
        zero.parts[lane / kLanes][lane % kLanes] = shift;
        minimum.parts[lane / kLanes][lane % kLanes] = lowest;
      }
      lane += run;
      if ((remaining -= run) == 0) ++block, remaining = width;
    }
    const Bytes bytes = read_codes<Bits>(codes + i * Bits / 8, length);
    for (int part = 0; part < kParts; ++part) {
      const size_t at = i + part * kLanes;
      const F32 unit = decoder.value(widen_part(bytes, part));
      store(span.units + at, unit);
      store(span.steps + at, step.parts[part]);
      store(span.values + at, (unit - zero.parts[part]) * step.parts[part] - minimum.parts[part]);
      if constexpr (std::is_same_v<Decoder, TableDecoder>) store(span.codes + at, widen_part(bytes, part));
    }
  }
}

Spread spread_for(const Side& side) {
  if (!side.steps) return with_dense(side.type, [](auto type) -> Spread { return spread_dense<decltype(type)>; });
  return with_decoder(side.element, [&](auto bits, auto decoder) -> Spread {
    return spread_codes<decltype(bits)::value, decltype(decoder)>;
  });
}

// What one side's rounding can account for. All zero for a dense side.
struct Room {
  F32 step, gap, size, reach;  // to the next code outward, and toward the other side; the code's worth; for clipping
  I32 rising, saturated;       // the other side lies toward higher codes; there is no code that way
};

struct Spacing {
  float least_normal, quantum, lowest, highest;
  uint32_t binade_mask;
  bool has_table;
  float below[16], above[16];  // from each entry of a table to its neighbours

  explicit Spacing(const Element& e)
      : least_normal(e.integer ? 1 : power_of_two(1 - e.bias)),
        quantum(e.integer ? 1 : power_of_two(-e.mantissa_bits)),
        lowest(e.lowest),
        highest(e.highest),
        binade_mask(e.integer ? 0 : kExponent),
        has_table(e.has_table) {
    for (int code = 0; code < 15; ++code) above[code] = below[code + 1] = e.table[code + 1] - e.table[code];
    below[0] = above[0], above[15] = below[15];
  }

  INLINE Room room(const Span& span, size_t at, F32 to_other) const {
    const F32 unit = load<F32>(span.units + at), signed_step = load<F32>(span.steps + at);
    const F32 worth = magnitude(signed_step), size = magnitude(unit);
    const F32 binade = greater_magnitude(F32(U32(unit) & binade_mask), splat(least_normal));
    F32 step = binade * quantum * worth;
    const I32 rising = (I32(to_other) ^ I32(signed_step)) >= 0;
    // Just inside a power of two, codes lie twice as close.
    const I32 closer = (size == binade) & (binade > least_normal) & (rising ^ (unit > 0));
    const I32 saturated = (rising & (unit >= highest)) | (~rising & (unit <= lowest));
    F32 gap = closer ? step * 0.5f : step;
    if (has_table) {
      const U32 code = load<U32>(span.codes + at);
      const F32 down = look_up(below, code), up = look_up(above, code);
      step = greater(down, up) * worth, gap = (rising ? up : down) * worth;
    }
    return {step, gap, size * worth, saturated ? worth * (kClipReach * highest) : F32{}, rising, saturated};
  }
};

struct Totals {
  I32 counts[kCounts];
  F32 sums[kSums - kCounts], largest_error, peak;
};

template <bool ExpectedCoded, bool ActualCoded>
void tally(const Span& expected, const Span& actual, const Spacing (&spacing)[2], size_t count, Slack slack,
           Totals& out) {
  Totals totals = out;
  for (size_t at = 0; at < count; at += kLanes) {
    F32 a = load<F32>(expected.values + at), b = load<F32>(actual.values + at);
    const I32 finite = (I32(magnitude(a)) < int(kExponent)) & (I32(magnitude(b)) < int(kExponent));
    I32 broken = ~finite;
    if constexpr (!ExpectedCoded && !ActualCoded) broken &= a != b;
    a = finite ? a : F32{};
    b = finite ? b : F32{};
    const F32 error = b - a, distance = magnitude(error);
    Room first = {}, second = {};
    if constexpr (ExpectedCoded) first = spacing[0].room(expected, at, error);
    if constexpr (ActualCoded) second = spacing[1].room(actual, at, -error);

    const F32 size =
        greater_magnitude(greater_magnitude(magnitude(a), magnitude(b)), greater_magnitude(first.size, second.size));
    const F32 loose = size * slack.relative + slack.absolute, bound = first.step + second.step + loose;
    const I32 free = ~(first.saturated | second.saturated) & finite, past = (distance > bound) & finite;
    const I32 clipped = past & (distance <= bound + first.reach + second.reach);
    const F32 floor_gap = (first.rising ? first.gap : F32{}) + (second.rising ? second.gap : F32{});
    const I32 flags[kCounts] = {(a != b) | broken,
                                (past & ~clipped) | broken,
                                clipped,
                                free & (distance > (first.gap + second.gap) * 0.5f + loose),
                                free & (distance > floor_gap + loose),
                                broken};
    const F32 steps = finite ? first.step * first.step + second.step * second.step : F32{};
    const F32 terms[kSums - kCounts] = {distance, error, error * error, a * a, b * b, steps};
    for (int i = 0; i < kCounts; ++i) totals.counts[i] -= flags[i];  // a true comparison is -1
    for (int i = 0; i < kSums - kCounts; ++i) totals.sums[i] += terms[i];
    totals.largest_error = greater_magnitude(totals.largest_error, distance);
    totals.peak = greater_magnitude(totals.peak, magnitude(a));
  }
  out = totals;
}

void compare_rows(const Side& expected, const Side& actual, Slack slack, double* out) {
  const Spread spread[2] = {spread_for(expected), spread_for(actual)};
  const Spacing spacing[2] = {Spacing(expected.element), Spacing(actual.element)};
  const auto measure = expected.steps ? (actual.steps ? tally<true, true> : tally<true, false>)
                                      : (actual.steps ? tally<false, true> : tally<false, false>);
  Span spans[2];
  for (size_t row = 0; row < expected.grid.rows; ++row, out += kColumns) {
    Totals totals = {};
    for (size_t left = 0; left < expected.grid.cols; left += kSpan) {
      const size_t count = lesser(kSpan, expected.grid.cols - left);
      spread[0](expected, row, left, count, spans[0]);
      spread[1](actual, row, left, count, spans[1]);
      // The last vector's spare lanes hold zeros on both sides, whatever bits pad the codes.
      for (size_t i = count; i % kLanes; ++i) spans[0].values[i] = spans[1].values[i] = 0;
      measure(spans[0], spans[1], spacing, count, slack, totals);
    }
    for (int column = 0; column < kSums; ++column) {
      double sum = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        sum += column < kCounts ? double(totals.counts[column][lane]) : double(totals.sums[column - kCounts][lane]);
      out[column] = sum;
    }
    out[kLargestError] = largest_magnitude(U32(totals.largest_error));
    out[kPeak] = largest_magnitude(U32(totals.peak));
  }
}

}  // namespace

const Kernels NARROWCAST_TARGET = {compare_rows};

}  // namespace narrowcast::compare
