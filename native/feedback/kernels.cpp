#include "kernels.h"

#include "../codec/elements.h"
#include "../codec/scales.h"

namespace narrowcast::feedback {
namespace {

template <bool Directed>
INLINE F32 nearest(const FloatCoder<Directed>& coder, F32 x) {
  auto rounded = coder.round(x);
  return F32(U32(rounded.sum - rounded.magic) | (U32(x) & kSign));
}

template <bool Directed>
INLINE F32 nearest(const IntegerCoder<Directed>& coder, F32 x) {
  return coder.round(x) - coder.kMagic;
}

// The rows of a panel that fit one vector.
template <class Coder>
struct Strip {
  const Panel& panel;
  const Coder& coder;
  F32 values[kPanelWidth];

  // Turns a column into its error, and hands that to the columns before `stop`.
  INLINE void settle(F32* columns, size_t column, size_t stop, F32 step) const {
    F32 error = columns[column] - nearest(coder, columns[column] / step) * step;
    const float* spread = panel.spread + column * panel.width;
    for (size_t later = column + 1; later < stop; ++later) columns[later] -= error * spread[later];
    columns[column] = error;
  }

  // Each candidate is rehearsed with its feedback, so the errors compared are those that would be left.
  INLINE F32 best_scale(const Scales& scales, size_t start) const {
    size_t stop = start + panel.group;
    U32 key{};
    for (size_t column = start; column < stop; ++column) key = greater(key, extreme_key(values[column]));
    F32 plain = scales.plain(key), best = plain, least = F32(splat_bits(kExponent));
    F32 unit = 1 / scales.step(plain), trial[kPanelWidth];
    for (size_t i = 0; i < scales.search.offset_count; ++i) {
      F32 candidate = scales.neighbour(plain, scales.search.offsets[i]), cost{};
      F32 step = scales.step(scales.with_sign(candidate, key));
      for (size_t column = start; column < stop; ++column) trial[column] = values[column];
      for (size_t column = start; column < stop; ++column) {
        settle(trial, column, stop, step);
        F32 error = trial[column] * unit;
        cost += error * error * panel.importance[column];
      }
      best = cost < least ? candidate : best;
      least = cost < least ? cost : least;
    }
    return scales.with_sign(best, key);
  }

  INLINE void round(const Scales& scales, size_t row) {
    for (size_t column = 0; column < panel.width; ++column)
      values[column] = load<F32>(panel.values + column * panel.rows + row);
    F32 step{};
    for (size_t column = 0; column < panel.width; ++column) {
      size_t at = column * panel.rows + row;
      if (panel.group == 0) {
        step = load<F32>(panel.scales + at);
      } else if (column % panel.group == 0) {
        F32 scale = best_scale(scales, column);
        store(panel.scales + column / panel.group * panel.rows + row, scale);
        step = scales.step(scale);
      }
      U32 codes = coder.code(values[column] / step);
      for (int lane = 0; lane < kLanes; ++lane) panel.codes[at + lane] = uint8_t(codes[lane]);
      settle(values, column, panel.width, step);
      store(panel.values + at, values[column]);
    }
  }
};

template <class Coder>
void round_strips(const Panel& panel, const Coder& coder, const Scales& scales) {
  Strip<Coder> strip{panel, coder, {}};
  for (size_t row = 0; row < panel.rows; row += kLanes) strip.round(scales, row);
}

void round_panel(const Panel& panel, const Element& element, Rounding mode, const ScaleSearch& search) {
  with_coder(element, mode, [&](const auto& coder) { round_strips(panel, coder, Scales{search}); });
}

}  // namespace

const Kernels NARROWCAST_TARGET = {round_panel};

}  // namespace narrowcast::feedback
