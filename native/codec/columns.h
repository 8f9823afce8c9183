// Blocks, one in each lane, as a search holds them: whatever a trial need not do again has been done.
#pragma once

#include "elements.h"
#include "scales.h"

namespace narrowcast {
namespace {

template <class Coder, int Width>
struct AnyColumns {
  F32 values[Width];

  INLINE AnyColumns(const Coder&, const Scales&, U32) {}
  INLINE void set(int column, F32 x) { values[column] = Coder::folded(x); }
  INLINE bool can_win(const Trial&, const Choice&) const { return true; }

  // Calls sum(residual), which calls residual(column).
  template <class Sum>
  INLINE F32 over_residuals(const Coder& coder, F32 inverse_step, Sum sum) const {
    inverse_step = Coder::folded(inverse_step);
    return sum([&](int column) INLINED { return coder.residual(values[column] * inverse_step); });
  }
};

template <class Coder, int Width>
struct Columns : AnyColumns<Coder, Width> {
  using AnyColumns<Coder, Width>::AnyColumns;
};

// Rounding to nearest is symmetric, so magnitudes will do, each with the end of the range that lies on its side.
template <int Width>
struct Columns<IntegerCoder<false>, Width> {
  F32 sizes[Width], ends[Width];
  F32 below, above, extreme, extreme_end;
  U32 step_sign;

  INLINE Columns(const IntegerCoder<false>& coder, const Scales& scales, U32 key)
      : below(magnitude(coder.lowest)),
        above(coder.highest),
        extreme(key_magnitude(key)),
        extreme_end(greater_magnitude(below, above)),
        step_sign(U32(scales.with_sign(F32{}, key))) {}

  INLINE void set(int column, F32 x) {
    sizes[column] = magnitude(x);
    ends[column] = I32(U32(x) ^ step_sign) < 0 ? below : above;
  }

  // What clipping costs the extreme alone rules out the narrowest grids, since no sum is less than one of its terms.
  INLINE bool can_win(const Trial& trial, const Choice& choice) const {
    const F32 clipped = greater(extreme * magnitude(trial.inverse_step) - extreme_end, F32{});
    return any_below(clipped * clipped * trial.weight, choice.least_error);
  }

  template <class Sum>
  INLINE F32 over_residuals(const IntegerCoder<false>&, F32 inverse_step, Sum sum) const {
    inverse_step = magnitude(inverse_step);
    return sum([&](int column) INLINED {
      const F32 units = sizes[column] * inverse_step;
      return units - whole(lesser_magnitude(units, ends[column]));
    });
  }
};

#if defined(__AVX512F__)
// E2M1's values lie at least half a step apart, so the quarter that a size falls in tells which of them is nearest.
template <int Width>
struct Columns<FloatCoder<false>, Width> : AnyColumns<FloatCoder<false>, Width> {
  using Any = AnyColumns<FloatCoder<false>, Width>;
  F32 extreme;
  bool is_e2m1;

  INLINE Columns(const FloatCoder<false>& coder, const Scales& scales, U32 key)
      : Any(coder, scales, key), extreme(key_magnitude(key)), is_e2m1(coder.is_e2m1) {}

  template <class Sum>
  INLINE F32 over_residuals(const FloatCoder<false>& coder, F32 inverse_step, Sum sum) const {
    inverse_step = magnitude(inverse_step);
    if (!is_e2m1 || _mm512_cmp_ps_mask(extreme * inverse_step, splat(8), _CMP_NLT_UQ))
      return Any::over_residuals(coder, inverse_step, sum);
    const F32 low = {0, .5f, .5f, 1, 1, 1.5f, 1.5f, 2, 2, 2, 3, 3, 3, 3, 4, 4},
              high = {4, 4, 4, 4, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6};
    return sum([&](int column) INLINED {
      const F32 units = this->values[column] * inverse_step;
      const F32 quarters =
          _mm512_maskz_add_round_ps(0xffff, units, splat(0x1p21f), _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
      return units - F32(_mm512_permutex2var_ps(low, __m512i(quarters), high));
    });
  }
};
#endif

}  // namespace
}  // namespace narrowcast
