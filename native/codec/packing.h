// Sixteen codes to and from a little-endian bit stream, first code in the lowest bits.
#pragma once

#include "simd.h"

namespace narrowcast {
namespace {

using Pairs = uint16_t __attribute__((vector_size(kChunk)));
using Quads = uint32_t __attribute__((vector_size(kChunk)));
using Octets = uint64_t __attribute__((vector_size(kChunk)));
using HalfBytes = uint8_t __attribute__((vector_size(kChunk / 2)));

template <int Bits>
INLINE void pack(uint8_t* to, Bytes codes) {
  if constexpr (Bits == 8) {
    store(to, codes);
  } else if constexpr (Bits == 4) {
    Pairs pairs = Pairs(codes);
    store(to, __builtin_convertvector(pairs | pairs >> 4, HalfBytes));
  } else {
    Pairs pairs = Pairs(codes);
    Quads quads = Quads((pairs & 0x3f) | ((pairs >> 2) & 0xfc0));
    Octets octets = Octets((quads & 0xfff) | ((quads >> 4) & 0xfff000));
    octets = (octets & 0xffffff) | ((octets >> 8) & 0xffffff000000);
    store<uint64_t>(to, octets[0] | octets[1] << 48);
    store(to + 8, uint32_t(octets[1] >> 16));
  }
}

template <int Bits>
INLINE Bytes unpack(const uint8_t* from) {
  if constexpr (Bits == 8) {
    return load<Bytes>(from);
  } else if constexpr (Bits == 4) {
#if defined(__SSE2__)
    Pairs pairs = Pairs(_mm_unpacklo_epi8(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)), __m128i{}));
#else
    Pairs pairs = __builtin_convertvector(load<HalfBytes>(from), Pairs);
#endif
    return Bytes((pairs | pairs << 4) & 0x0f0f);
  } else {
    Octets octets = {load<uint64_t>(from), load<uint64_t>(from + 4) >> 16};
    Quads quads = Quads((octets & 0xffffff) | ((octets << 8) & 0xffffff00000000));
    Pairs pairs = Pairs((quads & 0xfff) | ((quads << 4) & 0xfff0000));
    return Bytes((pairs & 0x3f) | ((pairs << 2) & 0x3f00));
  }
}

template <int Bits>
constexpr size_t packed_bytes(size_t count) { return (count * Bits + 7) / 8; }

// The bits after a short chunk's last code are zero.
template <int Bits>
INLINE void write_codes(uint8_t* to, size_t count, Bytes codes) {
  if (count == kChunk) return pack<Bits>(to, codes);
  uint8_t padded[kChunk];
  const Bytes position = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  pack<Bits>(padded, codes & Bytes(position < uint8_t(count)));
  std::memcpy(to, padded, packed_bytes<Bits>(count));
}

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

}  // namespace
}  // namespace narrowcast
