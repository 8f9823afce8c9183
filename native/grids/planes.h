// Codes between the bit stream and planes of bits, a record at a time.
#pragma once

#include "../codec/packing.h"
#include "kernels.h"

namespace narrowcast::grids {
namespace {

constexpr uint64_t kEachByte = 0x0101010101010101;

INLINE void write_plane(const Plane& plane, const uint8_t* codes, size_t count, uint8_t* to) {
  if (plane.stride == 1) {  // single bits: the product gathers one from each byte in the highest
    for (size_t i = 0; i < count; i += 8)
      *to++ = uint8_t(((load<uint64_t>(codes + i) >> plane.lowest_bit) & kEachByte) * 0x0102040810204080 >> 56);
    return;
  }
  const uint64_t mask = kEachByte * ((1 << plane.bits) - 1);
  const size_t group = plane.stride * (8 / plane.bits);
  for (const uint8_t* end = codes + count; codes < end; codes += group)
    for (size_t left = 0; left < plane.stride; left += kChunk, to += kChunk) {
      Octets joined = {};
      for (size_t shift = 0, at = left; shift < 8; shift += plane.bits, at += plane.stride)
        joined |= ((load<Octets>(codes + at) >> plane.lowest_bit) & mask) << shift;
      store(to, joined);
    }
}

INLINE void add_plane(const Plane& plane, const uint8_t* from, size_t count, uint8_t* codes) {
  if (plane.stride == 1) {
    for (size_t i = 0; i < count; i += 8) {
      const uint64_t spread = ((((*from++ * kEachByte) & 0x8040201008040201) + 0x7f * kEachByte) >> 7) & kEachByte;
      store(codes + i, load<uint64_t>(codes + i) | spread << plane.lowest_bit);
    }
    return;
  }
  const uint64_t mask = kEachByte * ((1 << plane.bits) - 1);
  const size_t group = plane.stride * (8 / plane.bits);
  for (const uint8_t* end = codes + count; codes < end; codes += group)
    for (size_t left = 0; left < plane.stride; left += kChunk, from += kChunk)
      for (size_t shift = 0, at = left; shift < 8; shift += plane.bits, at += plane.stride)
        store(codes + at, load<Octets>(codes + at) | ((load<Octets>(from) >> shift) & mask) << plane.lowest_bit);
}

void pack_stream(const uint8_t* codes, size_t count, int bits, uint8_t* stream) {
  with_any_bits(bits, [&](auto width) {
    constexpr int kBits = decltype(width)::value;
    if constexpr (kBits < 8)
      for (size_t i = 0; i < count; i += kChunk) pack_bytes<kBits>(stream + i / 8 * kBits, load<Bytes>(codes + i));
    else std::memcpy(stream, codes, count);
  });
}

void to_planes(const Records& given, const uint8_t* stream, uint8_t* out) {
  const Records records = given;
  with_any_bits(int(records.bits), [&](auto width) {
    constexpr int kBits = decltype(width)::value;
    for (size_t record = 0; record < records.count; ++record, out += records.record_bytes) {
      uint8_t codes[kSuperBlock];
      for (size_t i = 0; i < records.values; i += kChunk, stream += 2 * kBits) store(codes + i, unpack<kBits>(stream));
      for (const Plane* plane = records.planes; plane < records.planes + records.plane_count; ++plane)
        write_plane(Plane(*plane), codes, records.values, out + plane->offset);
    }
  });
}

void from_planes(const Records& given, const uint8_t* stored, uint8_t* stream) {
  const Records records = given;
  for (size_t record = 0; record < records.count; ++record, stored += records.record_bytes) {
    uint8_t codes[kSuperBlock];
    for (size_t i = 0; i < records.values; i += kChunk) store(codes + i, Bytes{});
    for (const Plane* plane = records.planes; plane < records.planes + records.plane_count; ++plane)
      add_plane(Plane(*plane), stored + plane->offset, records.values, codes);
    pack_stream(codes, records.values, int(records.bits), stream + record * records.values / 8 * records.bits);
  }
}

}  // namespace
}  // namespace narrowcast::grids
