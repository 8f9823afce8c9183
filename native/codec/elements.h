// Rounding scaled values to element codes, and reading codes back.
#pragma once

#include "kernels.h"
#include "packing.h"

namespace narrowcast {
namespace {

// Adding 2^23 quanta makes the hardware round to a whole number of them, ties to even, and leaves the count in
// the sum's low bits. `Directed` coders then move that count by one where another rounding mode differs.
template <bool Directed>
struct FloatCoder {
  F32 highest, least_normal, to_quanta, to_magic;
  U32 mantissa_shift, sign_shift, magnitude_bits;
  float quantum_per_binade;
  Rounding rounding;
  bool is_e2m1;

  FloatCoder(const Element& element, Rounding mode)
      : highest(splat(element.highest)),
        least_normal(splat(power_of_two(1 - element.bias))),
        to_quanta(splat(power_of_two(23 - element.mantissa_bits))),
        // A few quanta more, which cancel the exponent's bias in the code's byte.
        to_magic(F32(U32(to_quanta) + (-(U32(least_normal) >> (23 - element.mantissa_bits)) & 0xff))),
        mantissa_shift(splat_bits(23 - element.mantissa_bits)),
        sign_shift(splat_bits(32 - element.bits)),
        magnitude_bits(splat_bits((1 << (element.bits - 1)) - 1)),
        quantum_per_binade(power_of_two(-element.mantissa_bits)),
        rounding(mode),
        is_e2m1(element.mantissa_bits == 1 && element.bias == 1 && element.highest == 6) {}

  struct Rounded {
    F32 binade, magic, sum;
  };

  INLINE Rounded round(F32 x) const {
    F32 size = magnitude_up_to(x, highest);
    F32 binade = greater_magnitude(F32(U32(size) & kExponent), least_normal);
    F32 magic = binade * to_magic;
    F32 sum = exact_product_plus(binade, to_magic, size);
    if constexpr (Directed) {
      F32 short_by = size - (sum - magic);
      I32 negative = I32(x) < 0;
      // A true comparison is -1.
      I32 move = rounding == Rounding::round ? -(short_by + short_by == binade * quantum_per_binade)
                                             : (~negative & (short_by < 0)) - (negative & (short_by > 0));
      sum = F32(I32(sum) + move);
    }
    return {binade, magic, sum};
  }

  // What `residual` takes in place of x.
  static INLINE F32 folded(F32 x) { return Directed ? x : magnitude(x); }

  // The rounding error, up to its sign.
  INLINE F32 residual(F32 x) const {
    if constexpr (Directed) {
      Rounded r = round(x);
      return magnitude(x) - (r.sum - r.magic);
    } else {
      // Ties may go either way here, so the magic number need not be a power of two.
      F32 size = lesser_magnitude(x, highest), binade = greater_magnitude(size, least_normal * 1.5f);
      return x - exact_product_plus(binade, to_quanta, exact_product_plus(binade, -to_quanta, size));
    }
  }

  INLINE U32 code(F32 x) const {
    Rounded r = round(x);
    U32 size = U32(r.sum) + shift_right(U32(r.binade), mantissa_shift);
    return (size & magnitude_bits) | (shift_right(U32(x), sign_shift) & ~magnitude_bits);
  }
};

template <bool Directed>
struct IntegerCoder {
  static constexpr float kMagic = 0x1.8p23f;
  F32 lowest, highest;
  U32 bias, mask;
  Rounding rounding;

  IntegerCoder(const Element& element, Rounding mode)
      : lowest(splat(element.lowest)),
        highest(splat(element.highest)),
        bias(splat_bits(element.bias)),
        mask(splat_bits((1 << element.bits) - 1)),
        rounding(mode) {}

  INLINE F32 round(F32 x) const {
    x = clamp(x, lowest, highest);
    F32 sum = x + kMagic;
    if constexpr (Directed) {
      F32 short_by = x - (sum - kMagic);
      I32 move = rounding == Rounding::round ? ((x < 0) & (short_by == -0.5f)) - ((x > 0) & (short_by == 0.5f))
                                             : short_by < 0;
      sum = F32(I32(sum) + move);
    }
    return sum;
  }

  static INLINE F32 folded(F32 x) { return x; }

  INLINE F32 residual(F32 x) const {
    if constexpr (!Directed) return x - whole(clamp(x, lowest, highest));
    return x - (round(x) - kMagic);
  }

  INLINE U32 code(F32 x) const { return (U32(round(x)) + bias) & mask; }
};

template <class Visit>
INLINE auto with_coder(const Element& element, Rounding mode, Visit visit) {
  if (mode == Rounding::rint)
    return element.integer ? visit(IntegerCoder<false>(element, mode)) : visit(FloatCoder<false>(element, mode));
  return element.integer ? visit(IntegerCoder<true>(element, mode)) : visit(FloatCoder<true>(element, mode));
}

template <int Bits>
struct FloatDecoder {
  Element element;

  INLINE F32 value(U32 code) const {
    I32 rest = I32(code & ((1 << (Bits - 1)) - 1));
    I32 normal = (rest << (23 - element.mantissa_bits)) + ((127 - element.bias) << 23);
    I32 subnormal = I32(to_float(rest) * power_of_two(1 - element.bias - element.mantissa_bits));
    U32 bits = U32(rest < (1 << element.mantissa_bits) ? subnormal : normal);
    if constexpr (Bits == 8) {
      bits = rest > element.highest_code ? splat_bits(kNaN) : bits;
      bits = I32(code) == element.nan_code ? splat_bits(kNaN) : bits;
      bits = rest == element.infinity_code ? splat_bits(kExponent) : bits;
    }
    return F32(bits | ((code << (32 - Bits)) & kSign));
  }
};

// These two ignore whatever lies above a code's bits.
template <int Bits>
struct IntegerDecoder {
  Element element;

  INLINE F32 value(U32 code) const {
    if constexpr (Bits == 8) return to_float((I32(code << 24) >> 24) & (element.lowest < 0 ? -1 : 0xff));
    else return to_float(I32(code & ((1 << Bits) - 1)) - element.bias);
  }
};

struct TableDecoder {
  Element element;

  INLINE F32 value(U32 code) const { return look_up(element.table, code); }
};

// Calls visit(bits, decoder).
template <class Visit>
INLINE auto with_decoder(const Element& element, Visit visit) {
  if (element.has_table) return visit(Constant<4>{}, TableDecoder{element});
  if (element.integer)
    return with_any_bits(element.bits,
                         [&](auto bits) { return visit(bits, IntegerDecoder<decltype(bits)::value>{element}); });
  return with_bits(element.bits, [&](auto bits) { return visit(bits, FloatDecoder<decltype(bits)::value>{element}); });
}

}  // namespace
}  // namespace narrowcast
