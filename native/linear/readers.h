// Turning packed codes into float lanes. A reader gives one stride's `Word`, and `value` takes each column out of it.
#pragma once

#include "../codec/dense.h"
#include "../codec/elements.h"
#include "../codec/packing.h"
#include "kernels.h"

namespace narrowcast::linear {
namespace {

// Fewer than `Size` bytes, then zeros.
template <size_t Size>
struct Tail {
  alignas(64) uint8_t bytes[64];

  INLINE Tail(const void* from, size_t count) {
#if defined(__AVX512F__)
    _mm512_store_si512(bytes, _mm512_maskz_loadu_epi8(count < 64 ? (1ull << count) - 1 : ~0ull, from));
#else
    std::memset(bytes, 0, Size);
    std::memcpy(bytes, from, count);
#endif
  }
};

INLINE F32 multiply_add(F32 a, F32 b, F32 sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#else
  return a * b + sum;
#endif
}

// Only the low bits of each index count.
INLINE F32 pick(F32 table, U32 index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), table);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(table, __m256i(index));
#else
  return F32{table[index[0] & 3], table[index[1] & 3], table[index[2] & 3], table[index[3] & 3]};
#endif
}

INLINE U32 counting(uint32_t first) {
  U32 numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = first + lane;
  return numbers;
}

// A lookup gives the value of the code in each lane's lowest bits, whatever lies above it.
template <int Bits, class Decoder>
struct Computed {
  Decoder decoder;
  explicit Computed(const Element& element) : decoder{element} {}
  INLINE F32 operator()(U32 code) const { return decoder.value(code); }
};

struct SignedByte {
  explicit SignedByte(const Element&) {}
  INLINE F32 operator()(U32 code) const { return to_float(I32(code << 24) >> 24); }
};

template <int Bits>
INLINE F32 table_from(const Element& element, uint32_t first) {
  if (element.has_table) return TableDecoder{element}.value(counting(first));
  return element.integer ? IntegerDecoder<Bits>{element}.value(counting(first))
                         : FloatDecoder<Bits>{element}.value(counting(first));
}

// One register holds the value of every code.
struct Table {
  F32 values;
  explicit Table(const Element& element) : values(table_from<4>(element, 0)) {}
  INLINE F32 operator()(U32 code) const { return pick(values, code); }
};

// One or two registers hold every magnitude.
template <int Bits>
struct MagnitudeTable {
  F32 low, high;
  explicit MagnitudeTable(const Element& element)
      : low(table_from<Bits>(element, 0)), high(table_from<Bits>(element, kLanes)) {}

  INLINE F32 operator()(U32 code) const {
    F32 size = pick(low, code);
#if defined(__AVX512F__)
    if constexpr (Bits == 6) size = _mm512_permutex2var_ps(low, __m512i(code), high);
#endif
    return F32(U32(size) | ((code << (32 - Bits)) & kSign));
  }
};

// A stream of `Span` bits for each lane. What lies above them is left there.
template <int Span>
INLINE U32 spaced(const uint8_t* from) {
  constexpr size_t kBytes = kLanes * Span / 8;
#if defined(__AVX512F__)
  const F32 words = _mm512_maskz_loadu_ps((1 << kBytes / 4) - 1, from);
#elif defined(__AVX2__)
  const F32 words =
      _mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(I32(counting(0)) < int(kBytes / 4)));
#else
  const F32 words = load<F32>(Tail<4 * kLanes>(from, kBytes).bytes);
#endif
  const U32 start = counting(0) * Span, shift = start % 32;
  return U32(pick(words, start / 32)) >> shift | U32(pick(words, start / 32 + 1)) << 1 << (31 - shift);
}

template <int Bits, class Lookup>
struct WordReader {
  static constexpr int kBits = Bits, kPerLane = Bits <= 4 ? 8 : 4;
  static constexpr float kGain = 1;  // what steps must be multiplied by
  using Word = U32;
  Lookup lookup;

  explicit WordReader(const Element& element) : lookup(element) {}

  INLINE Word read(const uint8_t* from) const {
    if constexpr (Bits == 4 || Bits == 8) return load<U32>(from);
    if constexpr (Bits != 6) return spaced<Bits * kPerLane>(from);
#if defined(__AVX512F__)
    const U32 thirds = {0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0};
    __m512i spaced = _mm512_maskz_permutexvar_epi32(0xffff, __m512i(thirds), _mm512_maskz_loadu_epi32(0xfff, from));
    return U32(_mm512_shuffle_epi8(spaced, _mm512_set4_epi32(0x0c0b0a09, 0x09080706, 0x06050403, 0x03020100)));
#else
    U32 word;
    for (int lane = 0; lane < kLanes - 1; ++lane) word[lane] = load<uint32_t>(from + 3 * lane);
    word[kLanes - 1] = load<uint32_t>(from + 3 * kLanes - 4) >> 8;
    return word;
#endif
  }

  INLINE F32 value(Word word, int column) const { return lookup(word >> (Bits * column)); }
  INLINE F32 in_order(Bytes codes, int part) const { return lookup(widen_part(codes, part)); }
};

#if defined(__AVX2__)
// Moved one bit down, an E4M3 code is the float16 of 1/256 its value, subnormals included, and the processor widens
// those. The two NaN codes read as 480, so callers keep them out.
struct E4M3Reader {
  static constexpr int kBits = 8, kPerLane = 2;
  static constexpr float kGain = 256;
  using Word = U16;
  using Signed = int16_t __attribute__((vector_size(2 * kLanes)));

  explicit E4M3Reader(const Element&) {}

  static INLINE F32 from_high_bytes(U16 word) {
    U16 halves = U16(Signed(word) >> 1) & 0xbf80;
    return Float16::read(reinterpret_cast<const uint16_t*>(&halves));
  }

  INLINE Word read(const uint8_t* from) const { return load<U16>(from); }
  INLINE F32 value(Word word, int column) const { return from_high_bytes(column ? word : word << 8); }

  INLINE F32 in_order(Bytes codes, [[maybe_unused]] int part) const {
#if defined(__AVX512F__)
    return from_high_bytes(U16(_mm256_cvtepu8_epi16(__m128i(codes))) << 8);
#else
    return from_high_bytes(U16(part ? _mm_unpackhi_epi8(__m128i{}, __m128i(codes))
                                    : _mm_unpacklo_epi8(__m128i{}, __m128i(codes))));
#endif
  }
};
#endif

template <int Bits>
using FloatReader = WordReader<Bits, Computed<Bits, FloatDecoder<Bits>>>;

template <int Bits>
using IntegerReader = WordReader<Bits, Computed<Bits, IntegerDecoder<Bits>>>;

template <class Visit>
INLINE auto with_reader(const Element& element, Visit visit) {
  if (element.bits == 8) {
    if (element.integer && element.lowest == 0) return visit(IntegerReader<8>(element));
    if (element.integer) return visit(WordReader<8, SignedByte>(element));
#if defined(__AVX2__)
    if (element.mantissa_bits == 3 && element.bias == 7) return visit(E4M3Reader(element));
#endif
    return visit(FloatReader<8>(element));
  }
  if (element.bits == 2) return visit(IntegerReader<2>(element));
  if (element.bits == 3) return visit(IntegerReader<3>(element));
  if (element.bits == 5) return visit(IntegerReader<5>(element));
  if (element.bits == 7) return visit(IntegerReader<7>(element));
  if (element.bits == 6 && element.integer) return visit(IntegerReader<6>(element));
  if constexpr (kLanes == 16) {
    if (element.bits == 4) return visit(WordReader<4, Table>(element));
    return visit(WordReader<6, MagnitudeTable<6>>(element));
  } else {
    if (element.bits == 6) return visit(FloatReader<6>(element));
    if (element.has_table) return visit(WordReader<4, Computed<4, TableDecoder>>(element));
    if (element.integer) return visit(IntegerReader<4>(element));
    if constexpr (kLanes == 8) return visit(WordReader<4, MagnitudeTable<4>>(element));
    else return visit(FloatReader<4>(element));
  }
}

}  // namespace
}  // namespace narrowcast::linear
