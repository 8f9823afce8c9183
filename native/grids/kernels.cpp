#include "kernels.h"

#include "planes.h"
#include "search.h"

namespace narrowcast::grids {
namespace {

constexpr size_t kTile = 16, kVectors = kTile / kLanes;  // blocks that are fitted together: whole super-blocks

// Turns blocks so that each has a lane. `block(lane)` is where that one starts.
template <class Type, class Block>
INLINE void read_blocks(F32* columns, size_t width, Block block) {
  for (size_t left = 0; left < width; left += kLanes) {
    U32 square[kLanes];
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kLanes; ++lane) square[lane] = U32(Type::read(block(lane) + left));
    transpose(square);
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) columns[left + i] = F32(square[i]);
  }
}

// Past the last block, that one is repeated.
template <int Width>
void read_tile(const Weights& weights, size_t first, F32 (&values)[kVectors][Width]) {
  with_dense(weights.type, [&](auto type) {
    using Type = decltype(type);
    const auto* data = static_cast<const typename Type::Stored*>(weights.data);
    for (size_t value = 0; value < kTile * Width; value += 64 / sizeof *data)
      prefetch(data + (first + kTile) * Width + value, 0);
    for (size_t v = 0; v < kVectors; ++v)
      read_blocks<Type>(values[v], Width, [&](size_t lane) INLINED {
        return data + lesser(first + v * kLanes + lane, weights.grid.count - 1) * Width;
      });
  });
}

INLINE void choose_outers(const Plain (&plain)[kVectors], const Search& search, Outers (&outers)[kVectors]) {
  float steps[kTile], depths[kTile];
  for (size_t v = 0; v < kVectors; ++v)
    store(steps + v * kLanes, plain[v].step), store(depths + v * kLanes, plain[v].depth);
  for (size_t first = 0; search.span && first < kTile; first += search.span) {
    float widest = steps[first], deepest = depths[first];
    for (size_t i = first; i < first + search.span; ++i) {
      widest = __builtin_fabsf(steps[i]) > __builtin_fabsf(widest) ? steps[i] : widest;
      deepest = greater(deepest, depths[i]);
    }
    for (size_t i = first; i < first + search.span; ++i) steps[i] = widest, depths[i] = deepest;
  }
  const float end = search.lowest_scale ? search.lowest_scale : search.highest_scale;
  for (size_t v = 0; v < kVectors; ++v)
    outers[v] = search.span ? Outers{as_scale(load<F32>(steps + v * kLanes) * search.room / end),
                                     as_scale(load<F32>(depths + v * kLanes) * search.room / search.highest_scale)}
                            : Outers{splat(1), splat(1)};
}

// A byte for each.
template <class Codes, class Steps>
INLINE U32 four_codes(const Codes& coder, const Steps& in_steps, const F32* values) {
  U32 four = {};
  for (int i = 0; i < 4; ++i) four |= (coder.code(in_steps(values[i])) & 0xff) << 8 * i;
  return four;
}

template <int Width, bool Minima, bool Weighted, class Codes>
float fit_blocks(const Weights& weights, const Search search, const Codes coder, const float* importance,
                 uint8_t* stream, const Fitted& fitted) {
  const Grid grid = weights.grid;
  F32 largest = {};
  for (size_t first = 0; first < grid.count; first += kTile) {
    F32 values[kVectors][Width];
    Plain plain[kVectors];
    Outers outers[kVectors];
    read_tile<Width>(weights, first, values);
    for (size_t v = 0; v < kVectors; ++v) {
      plain[v] = plain_grid(values[v], Width, search);
      largest = greater_magnitude(largest, plain[v].size);
    }
    choose_outers(plain, search, outers);

    uint32_t codes[kTile][Width / 4];
    float found[4][kTile];
    for (size_t v = 0; v < kVectors; ++v) {
      F32 shares[Width];
      size_t places[kLanes], place = (first + v * kLanes) % grid.across;
      for (size_t& own : places) own = place, place = place + 1 < grid.across ? place + 1 : 0;
      if constexpr (Weighted)
        read_blocks<Float32>(shares, Width, [&](size_t lane) INLINED { return importance + places[lane] * Width; });

      const Stored best = best_grid<Minima>(plain[v], outers[v], search, [&](const auto& in_steps) INLINED {
        F32 sums[4] = {};
#pragma GCC unroll 32
        for (int i = 0; i < Width; ++i) {
          const F32 units = in_steps(values[v][i]), error = units - coder.nearest(units);
          sums[i % 4] += Weighted ? error * error * shares[i] : error * error;
        }
        return (sums[0] + sums[2]) + (sums[1] + sums[3]);
      });

      const InSteps<Minima> in_steps(best, outers[v]);
      for (int word = 0; word < Width / 4; ++word) {
        const U32 four = four_codes(coder, in_steps, values[v] + 4 * word);
        for (size_t lane = 0; lane < kLanes; ++lane) codes[v * kLanes + lane][word] = four[lane];
      }
      const F32 parts[4] = {best.scale, best.minimum, outers[v].scale, outers[v].minimum};
      for (int part = 0; part < 4; ++part) store(found[part] + v * kLanes, parts[part]);
    }

    const size_t count = lesser(kTile, grid.count - first), bits = search.element.bits;
    pack_stream(reinterpret_cast<const uint8_t*>(codes), count * Width, int(bits), stream + first * Width / 8 * bits);
    float* const outputs[4] = {fitted.scales, fitted.minima, fitted.outer_scales, fitted.outer_minima};
    for (int part = 0; part < 4; ++part) std::memcpy(outputs[part] + first, found[part], count * sizeof(float));
  }
  return largest_magnitude(U32(largest));
}

// The same for blocks of any width, with minima and without super-blocks.
template <bool Weighted>
float fit_wide_blocks(const Weights& weights, const Search search, const float* importance, uint8_t* stream,
                      const Fitted& fitted, F32* values) {
  const size_t width = search.width, bits = search.element.bits, blocks = weights.grid.count;
  const EvenCodes coder(search.element);
  const Outers ones{splat(1), splat(1)};
  F32 *shares = values + width, largest = {};
  for (size_t first = 0; first < blocks; first += kLanes) {
    const size_t count = lesser(size_t(kLanes), blocks - first);
    size_t starts[kLanes], places[kLanes];
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const size_t block = first + lesser(lane, count - 1);
      starts[lane] = block * width, places[lane] = Weighted ? block % weights.grid.across * width : 0;
    }
    with_dense(weights.type, [&](auto type) {
      using Type = decltype(type);
      const auto* data = static_cast<const typename Type::Stored*>(weights.data);
      read_blocks<Type>(values, width, [&](size_t lane) INLINED { return data + starts[lane]; });
    });
    if constexpr (Weighted)
      read_blocks<Float32>(shares, width, [&](size_t lane) INLINED { return importance + places[lane]; });

    const Plain plain = plain_grid(values, width, search);
    largest = greater_magnitude(largest, plain.size);
    const Stored best = best_grid<true>(plain, ones, search, [&](const auto& in_steps) INLINED {
      F32 sums[4] = {};
      for (size_t left = 0; left < width; left += kChunk) {
#pragma GCC unroll 16
        for (size_t i = 0; i < kChunk; ++i) {
          const F32 units = in_steps(values[left + i]), error = units - coder.nearest(units);
          sums[i % 4] += Weighted ? error * error * shares[left + i] : error * error;
        }
      }
      return (sums[0] + sums[2]) + (sums[1] + sums[3]);
    });

    const InSteps<true> in_steps(best, ones);
    for (size_t left = 0; left < width; left += kChunk) {
      uint32_t codes[kLanes][kChunk / 4];
      for (size_t word = 0; word < kChunk / 4; ++word) {
        const U32 four = four_codes(coder, in_steps, values + left + 4 * word);
        for (size_t lane = 0; lane < kLanes; ++lane) codes[lane][word] = four[lane];
      }
      for (size_t lane = 0; lane < count; ++lane)
        pack_stream(reinterpret_cast<const uint8_t*>(codes[lane]), kChunk, int(bits),
                    stream + (starts[lane] + left) / 8 * bits);
    }
    for (size_t lane = 0; lane < count; ++lane) {
      fitted.scales[first + lane] = best.scale[lane], fitted.minima[first + lane] = best.minimum[lane];
      fitted.outer_scales[first + lane] = fitted.outer_minima[first + lane] = 1;
    }
  }
  return largest_magnitude(U32(largest));
}

float fit(const Weights& weights, const Search& search, const float* importance, uint8_t* stream, const Fitted& fitted,
          void* scratch) {
  bool weighted = false;
  for (size_t column = 0; column < weights.grid.across * search.width; ++column) weighted |= importance[column] != 1;
  if (!is_narrow(search)) {
    const auto fit_wide = weighted ? fit_wide_blocks<true> : fit_wide_blocks<false>;
    return fit_wide(weights, search, importance, stream, fitted, static_cast<F32*>(scratch));
  }
  return with_search(search, [&](auto width, auto minima, auto coder) {
    constexpr int kWidth = decltype(width)::value;
    constexpr bool kMinima = decltype(minima)::value;
    return weighted ? fit_blocks<kWidth, kMinima, true>(weights, search, coder, importance, stream, fitted)
                    : fit_blocks<kWidth, kMinima, false>(weights, search, coder, importance, stream, fitted);
  });
}

// The error that a block's values are left with, once each has passed its own on to the later ones.
template <int Width, class Codes>
INLINE F32 rehearse(F32* units, size_t width, const Codes& coder, const float* spread, size_t pitch,
                    const float* importance) {
  F32 total = {};
  if constexpr (Width > 0) {
#pragma GCC unroll 32
    for (int i = 0; i < Width; ++i, spread += pitch) {
      const F32 error = units[i] - coder.nearest(units[i]);
#pragma GCC unroll 32
      for (int later = i + 1; later < Width; ++later) units[later] -= error * spread[later];
      total += error * error * importance[i];
    }
  } else {
    // Sixteen at a time stay in registers while they take the errors of all before them, which replace those in
    // `units`.
    for (size_t left = 0; left < width; left += kChunk) {
      F32 own[kChunk];
      for (size_t i = 0; i < kChunk; ++i) own[i] = units[left + i];
      for (size_t earlier = 0; earlier < left; ++earlier)
#pragma GCC unroll 16
        for (size_t i = 0; i < kChunk; ++i) own[i] -= units[earlier] * spread[earlier * pitch + left + i];
#pragma GCC unroll 16
      for (size_t i = 0; i < kChunk; ++i) {
        const F32 error = units[left + i] = own[i] - coder.nearest(own[i]);
#pragma GCC unroll 16
        for (size_t later = i + 1; later < kChunk; ++later)
          own[later] -= error * spread[(left + i) * pitch + left + later];
        total += error * error * importance[left + i];
      }
    }
  }
  return total;
}

// Each lane follows one row. Every trial is rehearsed with its feedback. A `Width` of 0 stands for the search's.
template <int Width, bool Minima, class Codes>
void round_strips(const feedback::Panel panel, const Search search, const Codes coder, const Fitted& fitted) {
  const size_t width = Width ? Width : search.width;
  for (size_t row = 0; row < panel.rows; row += kLanes) {
    F32 values[feedback::kPanelWidth];
    for (size_t column = 0; column < panel.width; ++column)
      values[column] = load<F32>(panel.values + column * panel.rows + row);
    for (size_t start = 0; start < panel.width; start += width) {
      const size_t block = start / width * panel.rows + row;
      const Outers outers{load<F32>(fitted.outer_scales + block), load<F32>(fitted.outer_minima + block)};
      const Plain plain = plain_grid(values + start, width, search);
      const Stored best = best_grid<Minima>(plain, outers, search, [&](const auto& in_steps) INLINED {
        F32 units[Width ? Width : feedback::kPanelWidth];
        for (size_t i = 0; i < width; ++i) units[i] = in_steps(values[start + i]);
        const float* spread = panel.spread + start * panel.width + start;
        return rehearse<Width>(units, width, coder, spread, panel.width, panel.importance + start);
      });
      store(fitted.scales + block, best.scale);
      store(fitted.minima + block, best.minimum);

      const InSteps<Minima> in_steps(best, outers);
      for (size_t column = start; column < start + width; ++column) {
        const F32 units = in_steps(values[column]);
        const F32 error = values[column] - (coder.nearest(units) * in_steps.step - in_steps.minimum);
        const U32 codes = coder.code(units);
        for (int lane = 0; lane < kLanes; ++lane) panel.codes[column * panel.rows + row + lane] = uint8_t(codes[lane]);
        const float* spread = panel.spread + column * panel.width;
        for (size_t later = column + 1; later < panel.width; ++later) values[later] -= error * spread[later];
        store(panel.values + column * panel.rows + row, error);
      }
    }
  }
}

void round_panel(const feedback::Panel& panel, const Search& search, const Fitted& fitted) {
  if (!is_narrow(search)) return round_strips<0, true>(panel, search, EvenCodes(search.element), fitted);
  with_search(search, [&](auto width, auto minima, auto coder) {
    round_strips<decltype(width)::value, decltype(minima)::value>(panel, search, coder, fitted);
  });
}

}  // namespace

const Kernels NARROWCAST_TARGET = {fit, round_panel, to_planes, from_planes};

}  // namespace narrowcast::grids
