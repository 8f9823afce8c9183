// Choosing a grid for kLanes blocks at once, one in each lane.
#pragma once

#include <initializer_list>

#include "../codec/dense.h"
#include "../codec/packing.h"
#include "../codec/scales.h"
#include "kernels.h"

namespace narrowcast::grids {
namespace {

struct EvenCodes {
  F32 lowest, highest;
  int bias;

  explicit EvenCodes(const Element& e) : lowest(splat(e.lowest)), highest(splat(e.highest)), bias(e.bias) {}
  INLINE F32 nearest(F32 units) const { return whole(clamp(units, lowest, highest)); }
  INLINE U32 code(F32 units) const { return U32(truncate(nearest(units)) + bias); }
};

struct TableCodes {
  float values[16], starts[16];  // each code's value, and the least that is rounded to it

  explicit TableCodes(const Element& e) {
    for (int i = 0; i < 16; ++i) values[i] = e.table[i], starts[i] = (e.table[i] + e.table[i ? i - 1 : 0]) / 2;
  }

  INLINE F32 nearest(F32 units) const { return look_up(values, code(units)); }

  INLINE U32 code(F32 units) const {
    U32 found = units >= starts[8] ? splat_bits(8) : U32{};
    for (uint32_t bit : {4, 2, 1}) found = units >= look_up(starts, found | bit) ? found | bit : found;
    return found;
  }
};

template <class Type>
INLINE F32 rounded_to(F32 x) {
  typename Type::Stored stored[kLanes];
  Type::write(stored, x);
  return Type::read(stored);
}

INLINE F32 as_minimum(F32 x, Dense type) {
  if (type == Dense::float16) return rounded_to<Float16>(clamp(x, splat(-65504.f), splat(65504.f)));
  return type == Dense::bfloat16 ? rounded_to<BFloat16>(x) : x;
}

INLINE F32 as_scale(F32 x, Dense type = Dense::float16) {
  auto within = [&](int mantissa_bits, int bias, float smallest, float largest) INLINED {
    const Scales scales{{2, mantissa_bits, bias, smallest, largest, false, 1, 0, 1, false, nullptr, 0}};
    return F32(U32(scales.representable(magnitude(x))) | (U32(x) & kSign));
  };
  if (type == Dense::float16) return within(10, 15, 0x1p-24f, 65504.f);
  return type == Dense::bfloat16 ? within(7, 127, 0x1p-126f, 0x1p127f) : within(23, 127, 0x1p-126f, 0x1p127f);
}

struct Plain {
  F32 size, step, middle, depth;
};

INLINE Plain plain_grid(const F32* values, size_t width, const Search& search) {
  F32 lowest = values[0], highest = values[0], size = {};
  for (size_t i = 0; i < width; ++i) {
    lowest = lesser(lowest, values[i]), highest = greater(highest, values[i]);
    size = greater_magnitude(size, magnitude(values[i]));
  }
  lowest += 0.f, highest += 0.f;  // so that zeros of either sign count alike
  if (!search.has_minima) return {size, (-lowest >= highest ? lowest : highest) / search.element.lowest, F32{}, F32{}};
  if (search.span) lowest = lesser(lowest, F32{});
  if (search.has_zero_points) {
    highest = greater(highest, F32{});
    lowest = lesser(lowest, 0.f - highest / (search.element.highest - 1));
  }
  return {size, (highest - lowest) / search.element.highest, (highest + lowest) * 0.5f, 0.f - lowest};
}

struct Outers {
  F32 scale, minimum, per_scale, per_minimum;

  Outers() = default;
  INLINE Outers(F32 scale, F32 minimum)
      : scale(scale), minimum(minimum), per_scale(1 / scale), per_minimum(1 / minimum) {}
};

struct Stored {
  F32 scale, minimum;
};

// The nearest grid that the format can hold, short of a step of zero.
INLINE Stored stored_grid(F32 step, F32 middle, float shift, const Outers& outers, const Search& search) {
  Stored grid = {};
  if (search.span) {
    const F32 wanted = step * outers.per_scale;
    grid.scale = whole(clamp(wanted, splat(search.lowest_scale), splat(search.highest_scale)));
    grid.scale = grid.scale == 0 ? (wanted < 0 ? splat(-1) : splat(1)) : grid.scale;
  } else {
    grid.scale = as_scale(step, search.float_type);
  }
  if (search.has_zero_points) {
    const F32 wanted = (search.element.highest / 2 + shift) - middle / grid.scale;
    grid.minimum = whole(clamp(wanted, splat(1), splat(search.element.highest))) * grid.scale;
  } else if (search.has_minima) {
    const F32 wanted = grid.scale * outers.scale * (search.element.highest / 2 + shift) - middle;
    grid.minimum = search.span ? whole(clamp(wanted * outers.per_minimum, F32{}, splat(search.highest_scale)))
                               : as_minimum(wanted, search.float_type);
    grid.minimum += 0.f;
  }
  return grid;
}

// From a value to its distance along the grid, in steps.
template <bool Minima>
struct InSteps {
  F32 step, minimum, inverse, offset;

  INLINE InSteps(Stored grid, const Outers& outers)
      : step(grid.scale * outers.scale),
        minimum(grid.minimum * outers.minimum),
        inverse(step == 0 ? F32{} : 1 / step),
        offset(minimum * inverse) {}

  INLINE F32 operator()(F32 value) const { return Minima ? value * inverse + offset : value * inverse; }
};

template <bool Minima, class Cost>
INLINE Stored best_grid(const Plain& plain, const Outers& outers, const Search& search, Cost cost) {
  F32 step = plain.step, middle = plain.middle, least = F32(splat_bits(kExponent));
  Stored best = stored_grid(step, middle, 0, outers, search);
  // Grids are made several at a time, so that their divisions overlap.
  constexpr size_t kAhead = 8;
  for (size_t first = 0, count; first < search.trial_count; first += count) {
    if (search.trials[first].from_best) {
      step = best.scale * outers.scale;
      middle = step * (search.element.highest / 2) - best.minimum * outers.minimum;
    }
    Stored grids[kAhead];
    for (count = 0; count < kAhead && first + count < search.trial_count; ++count) {
      const Trial trial = search.trials[first + count];
      if (count && trial.from_best) break;
      grids[count] = stored_grid(step * trial.stretch, middle, trial.shift, outers, search);
    }
    for (size_t i = 0; i < count; ++i) {
      const InSteps<Minima> in_steps(grids[i], outers);
      const F32 error = cost(in_steps) * (in_steps.step * in_steps.step);
      const I32 wins = error < least;
      best = {wins ? grids[i].scale : best.scale, wins ? grids[i].minimum : best.minimum};
      least = wins ? error : least;
    }
  }
  const Stored blank = search.has_zero_points ? Stored{splat(1), splat((search.element.highest + 1) / 2)} : Stored{};
  return {plain.size == 0 ? blank.scale : best.scale, plain.size == 0 ? blank.minimum : best.minimum};
}

// Whether the kernels for blocks of 16 and 32 serve. The others are for any width, and need minima.
INLINE bool is_narrow(const Search& search) { return search.width <= 32; }

// Calls visit(width, has minima, codes), for a narrow search.
template <class Visit>
INLINE auto with_search(const Search& search, Visit visit) {
  if (search.element.has_table) return visit(Constant<32>{}, std::false_type{}, TableCodes(search.element));
  auto with_minima = [&](auto width) {
    const EvenCodes codes(search.element);
    return search.has_minima ? visit(width, std::true_type{}, codes) : visit(width, std::false_type{}, codes);
  };
  return search.width == 16 ? with_minima(Constant<16>{}) : with_minima(Constant<32>{});
}

}  // namespace
}  // namespace narrowcast::grids
