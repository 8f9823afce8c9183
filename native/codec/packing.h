// Codes to and from a little-endian bit stream, first code in the lowest bits.
#pragma once

#include <type_traits>

#include "simd.h"

namespace narrowcast {
namespace {

using Doubles = uint16_t __attribute__((vector_size(kChunk)));
using Quads = uint32_t __attribute__((vector_size(kChunk)));
using Octets = uint64_t __attribute__((vector_size(kChunk)));
using HalfBytes = uint8_t __attribute__((vector_size(kChunk / 2)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));
using U64 = uint64_t __attribute__((vector_size(4 * kLanes)));

// Writes the low three bytes of each lane.
INLINE void store_triples(uint8_t* to, U64 lanes) {
#if defined(__AVX2__)
  const __m128i dense = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
  const U32 words = shuffle<EverySecond<0>>(U32(lanes), U32(lanes));
#endif
#if defined(__AVX512F__)
  const __m256i halves = _mm256_shuffle_epi8(load<__m256i>(&words), _mm256_set_m128i(dense, dense));
  const __m256i bytes = _mm256_permutevar8x32_epi32(halves, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 7, 7));
  _mm256_mask_storeu_epi32(to, 0x3f, bytes);
#elif defined(__AVX2__)
  const __m128i bytes = _mm_shuffle_epi8(load<__m128i>(&words), dense);
  store(to, _mm_cvtsi128_si64(bytes));
  store(to + 8, _mm_extract_epi32(bytes, 2));
#else
  const uint64_t bytes = (lanes[0] & 0xffffff) | lanes[1] << 24;
  std::memcpy(to, &bytes, 6);
#endif
}

// Writes 2 x kLanes codes, given as the even and the odd ones.
template <int Bits>
INLINE void pack(uint8_t* to, U32 even, U32 odd) {
  const U32 both = even | odd << Bits;
  if constexpr (Bits == 8) {
    store(to, narrow(both));
  } else if constexpr (Bits == 6) {
    store_triples(to, U64(both) | U64(both) >> 20);
  } else {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i words = __m128i(narrow(both));
    store(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
#elif defined(__SSE2__) && !defined(__AVX2__)
    const __m128i words = _mm_packs_epi32(__m128i(both), __m128i(both));
    store(to, _mm_cvtsi128_si32(_mm_packus_epi16(words, words)));
#else
    store(to, __builtin_convertvector(both, LaneBytes));
#endif
  }
}

template <int Bits>
INLINE Bytes unpack(const uint8_t* from) {
  if constexpr (Bits == 8) {
    return load<Bytes>(from);
  } else if constexpr (Bits == 4) {
#if defined(__SSE2__)
    Doubles doubles = Doubles(_mm_unpacklo_epi8(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)), __m128i{}));
#else
    Doubles doubles = __builtin_convertvector(load<HalfBytes>(from), Doubles);
#endif
    return Bytes((doubles | doubles << 4) & 0x0f0f);
  } else {
    // Eight codes in each half, parted three times into halves again.
    Octets octets;
    if constexpr (Bits > 4)
      octets = Octets{load<uint64_t>(from), load<uint64_t>(from + 2 * Bits - 8) >> (64 - 8 * Bits)};
    else if constexpr (Bits == 3) octets = Octets{load<uint32_t>(from), load<uint32_t>(from + 2) >> 8};
    else octets = Octets{load<uint16_t>(from), load<uint16_t>(from + 2)};
    constexpr uint64_t kFour = (1 << 4 * Bits) - 1;
    constexpr uint32_t kTwo = (1 << 2 * Bits) - 1;
    constexpr uint16_t kOne = (1 << Bits) - 1;
    Quads quads = Quads((octets & kFour) | ((octets << (32 - 4 * Bits)) & kFour << 32));
    Doubles doubles = Doubles((quads & kTwo) | ((quads << (16 - 2 * Bits)) & kTwo << 16));
    return Bytes((doubles & kOne) | ((doubles << (8 - Bits)) & uint16_t(kOne << 8)));
  }
}

// The inverse, for fewer than 8 bits.
template <int Bits>
INLINE void pack_bytes(uint8_t* to, Bytes codes) {
  const Quads quads = Quads((Doubles(codes) & 0xff) | Doubles(codes) >> 8 << Bits);
  const Octets fours = Octets((quads & 0xffff) | quads >> 16 << 2 * Bits);
  const Octets eights = (fours & 0xffffffff) | fours >> 32 << 4 * Bits;
  const uint64_t low = eights[0] | eights[1] << 8 * Bits, high = eights[1] >> (64 - 8 * Bits);
  std::memcpy(to, &low, Bits > 4 ? 8 : 2 * Bits);
  if constexpr (Bits > 4) std::memcpy(to + 8, &high, 2 * Bits - 8);
}

template <int Bits>
constexpr size_t packed_bytes(size_t count) { return (count * Bits + 7) / 8; }

template <int Bits>
INLINE Bytes read_codes(const uint8_t* from, size_t count) {
  if (count == kChunk) return unpack<Bits>(from);
  uint8_t padded[kChunk] = {};
  std::memcpy(padded, from, packed_bytes<Bits>(count));
  return unpack<Bits>(padded);
}

template <int Value>
using Constant = std::integral_constant<int, Value>;

template <class Visit>
INLINE auto with_bits(int bits, Visit visit) {
  return bits == 4 ? visit(Constant<4>{}) : bits == 6 ? visit(Constant<6>{}) : visit(Constant<8>{});
}

// Integers come in more widths.
template <class Visit>
INLINE auto with_any_bits(int bits, Visit visit) {
  if (bits == 2) return visit(Constant<2>{});
  if (bits == 3) return visit(Constant<3>{});
  if (bits == 7) return visit(Constant<7>{});
  return bits == 5 ? visit(Constant<5>{}) : with_bits(bits, visit);
}

}  // namespace
}  // namespace narrowcast
