// Choosing scales, one block per lane.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace narrowcast {
namespace {

// A block's extreme is carried rotated left by one bit: it then orders by magnitude and keeps its sign.
INLINE U32 extreme_key(F32 x) { return U32(x) << 1 | U32(x) >> 31; }
INLINE F32 key_magnitude(U32 key) { return F32(key >> 1); }

struct Scales {
  ScaleSearch search;

  INLINE bool powers_of_two() const { return search.mantissa_bits == 0; }
  INLINE int dropped_bits() const { return 23 - search.mantissa_bits; }
  INLINE float least_normal() const { return power_of_two(1 - search.bias); }

  INLINE F32 from_exponent(I32 exponent) const {
    exponent = lesser(exponent, I32(splat(search.largest)) >> 23);
    return exponent > 0 ? F32(exponent << 23) : splat(0x1p-127f);
  }

  // To nearest, but upward among subnormals, where rounding down would clip much of the block.
  INLINE F32 representable(F32 scale) const {
    scale = greater_magnitude(lesser_magnitude(scale, splat(search.largest)), splat(search.smallest));
    if (dropped_bits() == 0) return scale;
    U32 bits = U32(scale);
    uint32_t unit = 1u << dropped_bits();
    F32 nearest = F32((bits + (unit / 2 - 1) + ((bits >> dropped_bits()) & 1)) & ~(unit - 1));
    if (!any_below(scale, splat(least_normal()))) return nearest;
    F32 quanta = lesser_magnitude(scale, splat(least_normal())) * (1 / search.smallest);
    F32 upward = to_float(truncate(quanta) - (to_float(truncate(quanta)) < quanta)) * search.smallest;
    return scale < least_normal() ? upward : nearest;
  }

  INLINE F32 plain(U32 key) const {
    F32 size = key_magnitude(key), scale;
    if (powers_of_two()) {
      I32 bump = I32(U32(size) & kMantissa) > search.bump_above;
      scale = from_exponent((I32(size) >> 23) - (I32(splat(search.divisor)) >> 23) + 127 - bump);
    } else {
      scale = size / search.divisor;
      if (search.outer != 1) scale = search.outer_divides ? scale * search.outer : scale / search.outer;
      scale = representable(scale);
    }
    return I32(size) == 0 ? splat(1) : scale;
  }

  INLINE F32 neighbour(F32 scale, int32_t offset) const {
    I32 bits = I32(U32(scale) + uint32_t(offset));
    return powers_of_two() ? from_exponent(bits >> 23) : representable(F32(bits));
  }

  // The sign that sends the block's extreme to the negative end of the element's range.
  INLINE F32 with_sign(F32 scale, U32 key) const {
    return search.follows_sign ? F32(U32(scale) | (key > 1 ? ~key << 31 : U32{})) : scale;
  }

  INLINE F32 step(F32 scale) const {
    if (search.outer == 1) return scale;
    return search.outer_divides ? scale / search.outer : scale * search.outer;
  }

  INLINE U32 code(F32 scale) const {
    F32 size = magnitude(scale);
    if (powers_of_two()) return U32(size) >> 23;
    U32 normal = (U32(size) >> dropped_bits()) - ((127 - search.bias) << search.mantissa_bits);
    U32 subnormal = U32(truncate(lesser_magnitude(size, splat(least_normal())) * (1 / search.smallest)));
    return (size < least_normal() ? subnormal : normal) | (U32(scale) & kSign) >> (32 - 8 * search.bytes);
  }
};

struct Trial {
  F32 scale, inverse_step;
  F32 weight;  // turns an error in its steps into one in the plain scale's
};

// The best scale so far for each of kLanes blocks.
struct Choice {
  U32 key;
  F32 plain, best, least_error;

  static INLINE Choice of(const Scales& scales, U32 key) {
    F32 plain = scales.plain(key);
    return {key, plain, plain, F32(splat_bits(kExponent))};
  }

  INLINE Trial trial(const Scales& scales, size_t number) const {
    F32 scale = scales.neighbour(plain, scales.search.offsets[number]), ratio = scale / plain;
    return {scale, 1 / scales.step(scales.with_sign(scale, key)), ratio * ratio};
  }

  INLINE void consider(const Trial& trial, F32 error_in_steps) {
    F32 error = error_in_steps * trial.weight;
    best = error < least_error ? trial.scale : best;
    least_error = error < least_error ? error : least_error;
  }
};

template <class Stored>
INLINE void store_scale_codes(uint8_t* to, const uint32_t* codes, size_t count) {
  for (size_t i = 0; i < count; ++i) store(to + i * sizeof(Stored), Stored(codes[i]));
}

}  // namespace
}  // namespace narrowcast
