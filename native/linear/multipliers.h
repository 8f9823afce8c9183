// The ways to multiply one stride of codes by inputs. Each lays out the inputs, as `kVectors` vectors for each stride,
// from the stride's `columns`; decodes a word once for all tokens; and gives each lane's sum of products.
#pragma once

#include "readers.h"

namespace narrowcast::linear {
namespace {

template <class Reader>
struct InFloats : Reader {
  static constexpr int kVectors = Reader::kPerLane;
  struct Decoded {
    F32 values[kVectors];
  };

  static INLINE void lay_out(const U32* columns, float* inputs) {
    std::memcpy(inputs, columns, kVectors * sizeof(U32));
  }

  INLINE Decoded decode(typename Reader::Word word) const {
    Decoded decoded;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) decoded.values[i] = this->value(word, i);
    return decoded;
  }

  static INLINE F32 dot(const Decoded& decoded, const float* inputs) {
    F32 sum = decoded.values[0] * load<F32>(inputs);
#pragma GCC unroll 8
    for (int i = 1; i < kVectors; ++i) sum = multiply_add(decoded.values[i], load<F32>(inputs + i * kLanes), sum);
    return sum;
  }
};

// The instructions beyond a target's own are assembly, and the processor is asked for them at run time.
#if defined(__AVX512F__)
// A code of up to 6 bits is exactly a bfloat16. With such inputs a vector holds twice as many, and nothing is lost.
template <class Reader>
struct InPairs : Reader {
  static constexpr int kVectors = Reader::kPerLane / 2, kHalfBits = kVectors * Reader::kBits;
  struct Decoded {
    __m512i values[kVectors];
  };
  __m512i low, high;  // the value of every code, and again for whatever lies above its bits

  explicit InPairs(const Reader& reader) : Reader(reader), low(pairs_from(0)), high(pairs_from(32)) {}

  __m512i pairs_from(uint32_t first) const {
    const U16 halves[] = {narrow(U32(this->value(counting(first), 0)) >> 16),
                          narrow(U32(this->value(counting(first + kLanes), 0)) >> 16)};
    return load<__m512i>(halves);
  }

  static INLINE void lay_out(const U32* columns, float* inputs) {
    for (int i = 0; i < kVectors; ++i) store(inputs + i * kLanes, columns[i] >> 16 | columns[i + kVectors]);
  }

  INLINE Decoded decode(U32 word) const {
    if constexpr (kHalfBits < 16)
      word = U32(_mm512_mask_blend_epi16(0xaaaaaaaa, __m512i(word), __m512i(word << (16 - kHalfBits))));
    Decoded decoded;
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const __m512i codes = __m512i(word >> Reader::kBits * i);
      decoded.values[i] =
          Reader::kBits == 6 ? _mm512_permutex2var_epi16(low, codes, high) : _mm512_permutexvar_epi16(codes, low);
    }
    return decoded;
  }

  static INLINE F32 dot(const Decoded& decoded, const float* inputs) {
    F32 sum = {};
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i)
      asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(decoded.values[i]), "vm"(load<F32>(inputs + i * kLanes)));
    return sum;
  }
};
#endif

#if defined(__AVX2__)
// For 4-bit integers. A lane's eight inputs become integers of two bytes, under a power of two. A bfloat16 within 1/64
// of the largest of them stays exact, and a smaller one moves by at most 2^-14 of that largest.
struct InIntegers {
  static constexpr int kBits = 4, kPerLane = 8, kVectors = 6;
  static constexpr float kGain = 1;
  enum Input { kHighEven, kHighOdd, kLowEven, kLowOdd, kUnit, kBias };
  struct Decoded {
    U32 even, odd;
  };
  int bias;

  INLINE void lay_out(const U32* columns, float* inputs) const {
    U32 binade = splat_bits(14 << 23), laid[kVectors] = {};
    for (int i = 0; i < kPerLane; ++i) binade = greater(binade, columns[i] & kExponent);
    const F32 unit = F32(binade) * 0x1p-13f;  // infinite if an input is not finite, and so then is the sum
    I32 sum = {};
    for (int i = 0; i < kPerLane; ++i) {
      const I32 count = truncate(whole(F32(columns[i]) / unit));
      laid[kHighEven + i % 2] |= ((U32(count) + 128) >> 8 & 0xff) << i / 2 * 8;
      laid[kLowEven + i % 2] |= (U32(count) & 0xff) << i / 2 * 8;
      sum = I32(U32(sum) + U32(count));
    }
    laid[kUnit] = U32(unit), laid[kBias] = U32(to_float(sum) * unit * float(-bias));
    std::memcpy(inputs, laid, sizeof laid);
  }

  INLINE U32 read(const uint8_t* from) const { return load<U32>(from); }
  INLINE Decoded decode(U32 word) const { return {word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f}; }

  static INLINE U32 add_bytes(U32 sum, const Decoded& codes, const float* inputs) {
    const U32 even = load<U32>(inputs), odd = load<U32>(inputs + kLanes);
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes.even), "vm"(even));
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes.odd), "vm"(odd));
    return sum;
#else
    const __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(codes.even), __m256i(even)),
                                           _mm256_maddubs_epi16(__m256i(codes.odd), __m256i(odd)));
    return sum + U32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#endif
  }

  static INLINE F32 dot(const Decoded& codes, const float* inputs) {
    const U32 high = add_bytes(U32{}, codes, inputs + kHighEven * kLanes);
    const F32 sum = to_float(I32(add_bytes(high << 8, codes, inputs + kLowEven * kLanes)));
    return multiply_add(sum, load<F32>(inputs + kUnit * kLanes), load<F32>(inputs + kBias * kLanes));
  }
};
#endif

template <class Visit>
INLINE auto with_multiplier(const Element& element, [[maybe_unused]] Dense inputs, [[maybe_unused]] Dense out,
                            Visit visit) {
#if defined(__AVX2__)
  // Rounding the result to bfloat16 then moves it far more than the integers do.
  const bool is_coarse = inputs == Dense::bfloat16 && out == Dense::bfloat16;
  if (is_coarse && element.bits == 4 && element.integer && !element.has_table &&
      (kLanes == 8 || __builtin_cpu_supports("avx512vnni")))
    return visit(InIntegers{element.bias});
#endif
  return with_reader(element, [&](auto reader) INLINED {
    using Reader = decltype(reader);
#if defined(__AVX512F__)
    // A table holds integers of one byte, which are exact too.
    if constexpr (Reader::kBits <= 6)
      if (inputs == Dense::bfloat16 && __builtin_cpu_supports("avx512bf16")) return visit(InPairs<Reader>(reader));
#endif
    return visit(InFloats<Reader>{reader});
  });
}

}  // namespace
}  // namespace narrowcast::linear
