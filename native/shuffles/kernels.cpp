#include "kernels.h"

#include "../codec/packing.h"

namespace narrowcast::shuffles {
namespace {

INLINE U32 read_words(const uint8_t* from, size_t count) {
  if (count == kLanes) return load<U32>(from);
  U32 words = {};
  std::memcpy(&words, from, 4 * count);
  return words;
}

INLINE void write_words(uint8_t* to, U32 words, size_t count) {
#if defined(__AVX512F__)
  // A whole cache line need not be read first, and neighbouring stores are far apart.
  if (count == kLanes && reinterpret_cast<uintptr_t>(to) % 64 == 0)
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(words));
#endif
  if (count == kLanes) store(to, words);
  else std::memcpy(to, &words, 4 * count);
}

// Calls visit(top, left, height, width) for each tile. Neither side's rows are long runs, so tiles go in squares that
// both fit the cache.
template <class Visit>
INLINE void for_each_tile(size_t rows, size_t cols, size_t side, size_t square, Visit visit) {
  for (size_t first_row = 0; first_row < rows; first_row += square)
    for (size_t first_col = 0; first_col < cols; first_col += square)
      for (size_t top = first_row; top < lesser(first_row + square, rows); top += side)
        for (size_t left = first_col; left < lesser(first_col + square, cols); left += side)
          visit(top, left, lesser(side, rows - top), lesser(side, cols - left));
}

template <class Item>
void transpose_items(const Turn turn) {
  for_each_tile(turn.rows, turn.cols, 16, 256, [&](size_t top, size_t left, size_t height, size_t width) INLINED {
    for (size_t col = left; col < left + width; ++col)
      for (size_t row = top; row < top + height; ++row)
        store(turn.to + col * turn.to_pitch + row * sizeof(Item),
              load<Item>(turn.from + row * turn.from_pitch + col * sizeof(Item)));
  });
}

// Swaps the nibbles that lie `Span` places above and `Span` words before each other.
template <int Span = kNibbles / 2>
INLINE void turn_nibbles(U32 (&words)[kNibbles]) {
  constexpr uint32_t kLower = Span == 4 ? 0x0000ffff : Span == 2 ? 0x00ff00ff : 0x0f0f0f0f;
#pragma GCC unroll 8
  for (size_t i = 0; i < kNibbles; ++i) {
    if (i & Span) continue;
    const U32 differing = ((words[i] >> 4 * Span) ^ words[i + Span]) & kLower;
    words[i] ^= differing << 4 * Span, words[i + Span] ^= differing;
  }
  if constexpr (Span > 1) turn_nibbles<Span / 2>(words);
}

// A word holds `Items` items, so it is made of that many rows.
template <size_t Items>
void transpose_words(const Turn turn, const int* from_order, const int* to_order) {
  const size_t groups = turn.rows / Items, square = Items == 1 ? 128 : 32;
  for_each_tile(groups, turn.cols, kLanes, square, [&](size_t top, size_t left, size_t height, size_t width) INLINED {
    U32 squares[Items][kLanes];
    for (size_t group = 0; group < kLanes; ++group) {
      U32 words[Items];
      for (size_t place = 0; place < Items; ++place) {
        const size_t row = (top + lesser(group, height - 1)) * Items + to_order[place];
        const uint8_t* from = turn.from + row * turn.from_pitch + 4 * left;
        prefetch(from, 4 * square);
        words[place] = read_words(from, width);
      }
      if constexpr (Items > 1) turn_nibbles(words);
      for (size_t place = 0; place < Items; ++place) squares[place][group] = words[place];
    }
    for (size_t place = 0; place < Items; ++place) {
      transpose(squares[place]);
      for (size_t word = 0; word < width; ++word) {
        const size_t row = (left + word) * Items + from_order[place];
        write_words(turn.to + row * turn.to_pitch + 4 * top, squares[place][word], height);
      }
    }
  });
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

void transpose_matrix(const Turn& turn, size_t item_bytes) {
  const int only = 0;
  if (item_bytes == 1) transpose_items<uint8_t>(turn);
  else if (item_bytes == 2) transpose_items<uint16_t>(turn);
  else if (item_bytes == 4) transpose_words<1>(turn, &only, &only);
  else transpose_items<uint64_t>(turn);
}

void transpose_nibbles(const Turn& turn, const int* from_order, const int* to_order) {
  transpose_words<kNibbles>(turn, from_order, to_order);
}

void swap_nibbles(const uint8_t* from, size_t count, uint8_t* to) {
  for (size_t i = 0; i < count; ++i) to[i] = uint8_t(from[i] << 4 | from[i] >> 4);
}

INLINE void copy_scales(uint8_t* to, const uint8_t* from, size_t count) {
  if (count == 1) *to = *from;
  else if (count == 2) std::memcpy(to, from, 2);
  else std::memcpy(to, from, 4);
}

template <class Visit>
INLINE void with_group(size_t bytes, Visit visit) {
  bytes == 16 ? visit(Constant<16>{}) : bytes == 8 ? visit(Constant<8>{}) : visit(Constant<0>{});
}

// These two move 16 bytes.
template <int GroupBytes>
INLINE void join_halves(const uint8_t* stream, uint8_t* to) {
  if constexpr (GroupBytes == 0) return store(to, load<Bytes>(stream));
  const Octets first = Octets(unpack<4>(stream)), second = Octets(unpack<4>(stream + 8));
  if constexpr (GroupBytes == 16) store(to, first | second << 4);
  else store(to, Octets{first[0], second[0]} | Octets{first[1], second[1]} << 4);
}

template <int GroupBytes>
INLINE void part_halves(const uint8_t* from, uint8_t* stream) {
  if constexpr (GroupBytes == 0) return store(stream, load<Bytes>(from));
  const Octets low = Octets(load<Bytes>(from) & 15), high = Octets(load<Bytes>(from) >> 4);
  const Octets codes[] = {GroupBytes == 16 ? low : Octets{low[0], high[0]},
                          GroupBytes == 16 ? high : Octets{low[1], high[1]}};
  for (int i = 0; i < 2; ++i)
    store(stream + 8 * i, __builtin_convertvector(Doubles(codes[i]) | Doubles(codes[i]) >> 4, HalfBytes));
}

void interleave(const Interleaving& given, const uint8_t* scales, const uint8_t* codes, uint8_t* records) {
  const Interleaving sizes = given;
  with_group(sizes.group_bytes, [&](auto group) INLINED {
    for (size_t record = 0; record < sizes.count; ++record, scales += sizes.scale_bytes) {
      copy_scales(records, scales, sizes.scale_bytes);
      records += sizes.scale_bytes;
      for (size_t done = 0; done < sizes.code_bytes; done += 16, codes += 16, records += 16)
        join_halves<decltype(group)::value>(codes, records);
    }
  });
}

void deinterleave(const Interleaving& given, const uint8_t* records, uint8_t* scales, uint8_t* codes) {
  const Interleaving sizes = given;
  with_group(sizes.group_bytes, [&](auto group) INLINED {
    for (size_t record = 0; record < sizes.count; ++record, scales += sizes.scale_bytes) {
      copy_scales(scales, records, sizes.scale_bytes);
      records += sizes.scale_bytes;
      for (size_t done = 0; done < sizes.code_bytes; done += 16, codes += 16, records += 16)
        part_halves<decltype(group)::value>(records, codes);
    }
  });
}

}  // namespace

const Kernels NARROWCAST_TARGET = {transpose_matrix, transpose_nibbles, swap_nibbles, interleave, deinterleave};

}  // namespace narrowcast::shuffles
