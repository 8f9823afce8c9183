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

// Lanes must fit 8 bits.
INLINE Bytes narrow_parts(const U32 (&parts)[kParts]) {
#if defined(__AVX512F__)
  return __builtin_convertvector(parts[0], Bytes);
#elif defined(__AVX2__)
  __m256i words = _mm256_packus_epi32(__m256i(parts[0]), __m256i(parts[1]));
  __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  return Bytes(_mm_shuffle_epi32(bytes, 0xd8));
#elif defined(__SSE2__)
  return Bytes(_mm_packus_epi16(_mm_packs_epi32(__m128i(parts[0]), __m128i(parts[1])),
                                _mm_packs_epi32(__m128i(parts[2]), __m128i(parts[3]))));
#else
  Bytes bytes;
  for (int i = 0; i < kChunk; ++i) bytes[i] = uint8_t(parts[i / kLanes][i % kLanes]);
  return bytes;
#endif
}

// Lanes whose index has bit `Span` clear come from a, the others from b; `Upper` picks which half of each pair.
template <int Span, bool Upper, int... Lane>
INLINE U32 halves(U32 a, U32 b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (((Lane & Span) ? kLanes + Lane - Span : Lane) + (Upper ? Span : 0))...);
#else
  return __builtin_shuffle(a, b, U32{(((Lane & Span) ? kLanes + Lane - Span : Lane) + (Upper ? Span : 0))...});
#endif
}

// Reduces kLanes vectors at once: lane i of the result folds vector i, far halves first.
template <int Span = kLanes / 2, class Fold>
INLINE U32 fold_each(U32 (&vectors)[kLanes], Fold fold) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  for (int i = 0; i < Span; ++i) {
    U32 a = vectors[i], b = vectors[i + Span];
    vectors[i] = fold(halves<Span, false>(a, b, lanes), halves<Span, true>(a, b, lanes));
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
