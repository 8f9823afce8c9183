// Reading and writing float32, bfloat16 and float16 as float32 lanes.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd.h"

namespace narrowcast {
namespace {

struct Float32 {
  using Stored = float;
  static INLINE F32 read(const Stored* from) { return load<F32>(from); }
  static INLINE void write(Stored* to, F32 x) { store(to, x); }
};

struct BFloat16 {
  using Stored = uint16_t;
  static INLINE F32 read(const Stored* from) { return F32(widen(load<U16>(from)) << 16); }
  static INLINE void write(Stored* to, F32 x) {
    U32 bits = U32(x);
    store(to, narrow((x == x ? bits + 0x7fff + ((bits >> 16) & 1) : splat_bits(kNaN)) >> 16));
  }
};

struct Float16 {
  using Stored = uint16_t;

  static INLINE F32 read(const Stored* from) {
#if defined(__AVX512F__)
    return F32(_mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)));
#elif defined(__AVX2__)
    return F32(_mm256_cvtph_ps(load<__m128i>(from)));
#else
    U32 half = widen(load<U16>(from));
    I32 rest = I32(half & 0x7fff);
    I32 bits = (rest << 13) + (rest >= 0x7c00 ? I32{} + (224 << 23) : I32{} + (112 << 23));
    bits = rest < 0x400 ? I32(to_float(rest) * 0x1p-24f) : bits;
    return F32(U32(bits) | (half & 0x8000) << 16);
#endif
  }

  static INLINE void write(Stored* to, F32 x) {
#if defined(__AVX512F__)
    store(to, _mm512_maskz_cvtps_ph(0xffff, __m512(x), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    store(to, _mm256_cvtps_ph(__m256(x), _MM_FROUND_TO_NEAREST_INT));
#else
    F32 size = lesser_magnitude(magnitude(x), splat(65536.f));
    U32 binade = U32(greater_magnitude(F32(U32(size) & kExponent), splat(0x1p-14f)));
    U32 magic = binade + (13 << 23);
    U32 half = U32(size + F32(magic)) - magic + ((binade - (113 << 23)) >> 13);
    store(to, narrow((x == x ? half : splat_bits(0x7e00)) | (U32(x) & kSign) >> 16));
#endif
  }
};

template <class Visit>
INLINE auto with_dense(Dense type, Visit visit) {
  if (type == Dense::bfloat16) return visit(BFloat16{});
  if (type == Dense::float16) return visit(Float16{});
  return visit(Float32{});
}

struct Chunk {
  F32 parts[kParts];
};

// Two vectors' worth of consecutive values. Neighbours share a lane, as their codes will share a byte or a word.
struct Pairs {
  F32 even, odd;
};

template <class Type>
INLINE Pairs read_pairs(const typename Type::Stored* from) {
  if constexpr (std::is_same_v<Type, BFloat16>) {
    U32 both = load<U32>(from);
    return {F32(both << 16), F32(both & 0xffff0000)};
  } else {
    U32 first = U32(Type::read(from)), second = U32(Type::read(from + kLanes));
    return {F32(shuffle<EverySecond<0>>(first, second)), F32(shuffle<EverySecond<1>>(first, second))};
  }
}

// A short chunk is filled with zeros, which move neither a maximum nor an error.
template <class Type>
INLINE Chunk read_chunk(const typename Type::Stored* from, size_t count) {
  typename Type::Stored padded[kChunk];
  if (count < kChunk) {
    std::memset(padded, 0, sizeof padded);
    from = static_cast<decltype(from)>(std::memcpy(padded, from, count * sizeof *from));
  }
  Chunk chunk;
  for (int part = 0; part < kParts; ++part) chunk.parts[part] = Type::read(from + part * kLanes);
  return chunk;
}

template <class Type>
INLINE void write_chunk(typename Type::Stored* to, size_t count, const Chunk& chunk) {
  typename Type::Stored padded[kChunk];
  auto* target = count < kChunk ? padded : to;
  for (int part = 0; part < kParts; ++part) Type::write(target + part * kLanes, chunk.parts[part]);
  if (count < kChunk) std::memcpy(to, padded, count * sizeof *to);
}

}  // namespace
}  // namespace narrowcast
