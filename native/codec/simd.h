// Vectors of the target's own width (GCC scalarises wider ones), and the few operations that need intrinsics.
// Everything has internal linkage, so the linker cannot hand one target's code to another.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "checkpoints are little-endian");

namespace narrowcast {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Every target works on chunks of 16 values, so sums are taken in one order whatever the width.
constexpr int kChunk = 16;
constexpr int kParts = kChunk / kLanes;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using HalfLanes = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kChunk)));

constexpr uint32_t kSign = 0x80000000u, kExponent = 0x7f800000u, kMantissa = 0x007fffffu, kNaN = 0x7fc00000u;

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) { std::memcpy(to, &value, sizeof value); }

// The address may lie past the buffer's end.
INLINE void prefetch(const void* base, size_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead), 0, 2);
}

template <class T>
INLINE T lesser(T a, T b) { return a < b ? a : b; }

template <class T>
INLINE T greater(T a, T b) { return a > b ? a : b; }

INLINE F32 splat(float value) { return value - F32{}; }
INLINE U32 splat_bits(uint32_t value) { return value + U32{}; }
INLINE F32 magnitude(F32 x) { return F32(U32(x) & ~kSign); }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
INLINE I32 truncate(F32 x) { return __builtin_convertvector(x, I32); }
INLINE float power_of_two(int exponent) {
  uint32_t bits = uint32_t(exponent + 127) << 23;
  return load<float>(&bits);
}

// Magnitudes order as their bits do, and integer minima are one instruction where float ones need care for NaN.
INLINE F32 lesser_magnitude(F32 a, F32 b) { return F32(lesser(I32(a), I32(b))); }
INLINE F32 greater_magnitude(F32 a, F32 b) { return F32(greater(I32(a), I32(b))); }

INLINE F32 clamp(F32 x, F32 lowest, F32 highest) {
#if defined(__AVX512F__)
  return F32(_mm512_maskz_min_ps(0xffff, _mm512_maskz_max_ps(0xffff, __m512(x), __m512(lowest)), __m512(highest)));
#elif defined(__AVX2__)
  return F32(_mm256_min_ps(_mm256_max_ps(__m256(x), __m256(lowest)), __m256(highest)));
#else
  return lesser(greater(x, lowest), highest);
#endif
}

INLINE F32 squared(F32 x) { return x * x; }

// To nearest, for sizes below 2^22.
INLINE F32 whole(F32 x) {
#if defined(__AVX512F__)
  return F32(_mm512_maskz_roundscale_ps(0xffff, __m512(x), 8));
#elif defined(__AVX2__)
  return F32(_mm256_round_ps(__m256(x), 8));
#else
  return (x + 0x1.8p23f) - 0x1.8p23f;
#endif
}

INLINE bool any_below(F32 x, F32 limit) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(__m512(x), __m512(limit), _CMP_LT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(x < limit));
#else
  const I32 below = x < limit;
  return below[0] | below[1] | below[2] | below[3];
#endif
}

INLINE F32 magnitude_up_to(F32 x, F32 limit) {
#if defined(__AVX512F__)
  return F32(_mm512_maskz_range_ps(0xffff, __m512(x), __m512(limit), 0b1010));
#else
  return lesser_magnitude(magnitude(x), limit);
#endif
}

// All lanes of `count` are equal.
INLINE U32 shift_right(U32 x, U32 count) {
#if defined(__SSE2__) && !defined(__AVX2__)
  return x >> count[0];  // SSE2 has no shift by lanes
#else
  return x >> count;
#endif
}

INLINE U32 load_halves(const void* lower, const void* upper) {
#if defined(__AVX512F__)
  return U32(_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(load<__m256i>(lower)), load<__m256i>(upper), 1));
#else
  const U16 halves[] = {load<U16>(lower), load<U16>(upper)};
  return load<U32>(halves);
#endif
}

INLINE U32 widen(U16 x) {
#if defined(__AVX512F__)
  return U32(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(__AVX2__)
  return U32(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, U32);
#endif
}

// Lanes must fit 16 bits.
INLINE U16 narrow(U32 x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return U16(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
#else
  return __builtin_convertvector(x, U16);
#endif
}

INLINE U32 widen_part(Bytes bytes, int part) {
#if defined(__AVX512F__)
  (void)part;
  return U32(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(bytes)));
#elif defined(__AVX2__)
  return U32(_mm256_cvtepu8_epi32(part ? _mm_srli_si128(__m128i(bytes), 8) : __m128i(bytes)));
#else
  return U32{bytes[4 * part], bytes[4 * part + 1], bytes[4 * part + 2], bytes[4 * part + 3]};
#endif
}

// Entries of a table of 16. Only the low four bits of each index count.
INLINE F32 look_up(const float* table, U32 index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), load<F32>(table));
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<F32>(table), __m256i(index)),
                          _mm256_permutevar8x32_ps(load<F32>(table + 8), __m256i(index)), __m256(index << 28));
#else
  return F32{table[index[0] & 15], table[index[1] & 15], table[index[2] & 15], table[index[3] & 15]};
#endif
}

// For a product that is exact, so that fusing it with the sum changes nothing.
INLINE F32 exact_product_plus(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
  return F32(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
#elif defined(__AVX2__)
  return F32(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(c)));
#else
  return a * b + c;
#endif
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, int... Lane>
INLINE U32 shuffle(U32 a, U32 b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, U32{Pick::lane(Lane)...});
#endif
}

template <class Pick>
INLINE U32 shuffle(U32 a, U32 b) { return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{}); }

// Lanes whose index has bit `Span` clear come from a, the others from b; `Upper` picks which half of each pair.
template <int Span, bool Upper>
struct Halves {
  static constexpr uint32_t lane(int i) { return ((i & Span) ? kLanes + i - Span : i) + (Upper ? Span : 0); }
};

template <int First>
struct EverySecond {
  static constexpr uint32_t lane(int i) { return First + 2 * i; }
};

template <int Span = kLanes / 2>
INLINE void transpose(U32 (&vectors)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Span) continue;
    U32 a = vectors[i], b = vectors[i + Span];
    vectors[i] = shuffle<Halves<Span, false>>(a, b);
    vectors[i + Span] = shuffle<Halves<Span, true>>(a, b);
  }
  if constexpr (Span > 1) transpose<Span / 2>(vectors);
}

// Reduces kLanes vectors at once: lane i of the result folds vector i, far halves first.
template <int Span = kLanes / 2, class Fold>
INLINE U32 fold_each(U32 (&vectors)[kLanes], Fold fold) {
  for (int i = 0; i < Span; ++i) {
    U32 a = vectors[i], b = vectors[i + Span];
    vectors[i] = fold(shuffle<Halves<Span, false>>(a, b), shuffle<Halves<Span, true>>(a, b));
  }
  if constexpr (Span == 1) return vectors[0];
  else return fold_each<Span / 2>(vectors, fold);
}

INLINE float largest_magnitude(U32 magnitudes) {
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits = greater(bits, magnitudes[i]);
  return load<float>(&bits);
}

}  // namespace
}  // namespace narrowcast
